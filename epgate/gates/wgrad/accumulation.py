"""Does each expert's slice end as its starting value plus every microbatch's gradient, exactly?"""

from collections.abc import Iterator

from epgate.gates.batch import routes_of
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts import forward
from epgate.gates.experts.problem import rows_by_expert
from epgate.gates.routing import Ints
from epgate.gates.wgrad.ledger import ORDINARY_UNIT, Ledger, ordinary_rows, whole_rows


def cases(setting: CaseBuilder) -> Iterator[Case]:
    return forward.cases(setting)


def counts_of(trial: RankContext) -> Ints:
    """How many rows the case's routing gives each expert."""
    return rows_by_expert(routes_of(trial.scene).ids, trial.geometry.experts)


def run(trial: RankContext) -> None:
    ordinary, counts = trial.params.get("ordinary"), counts_of(trial)
    ledger = Ledger(trial, trial.open(), ORDINARY_UNIT if ordinary else 1.0)
    for number, rows in enumerate((counts, counts, counts // 2)):
        ledger.add((ordinary_rows if ordinary else whole_rows)(trial.geometry, rows, trial.seed + number))
    ledger.judge()
