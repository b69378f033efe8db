"""Is it right with H = I, and on both sides of tile and narrow-integer limits?"""

from collections.abc import Iterator

import numpy as np

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts import boundaries
from epgate.gates.wgrad.accumulation import counts_of
from epgate.gates.wgrad.ledger import Ledger, whole_rows


def cases(setting: CaseBuilder) -> Iterator[Case]:
    return boundaries.cases(setting)


def run(trial: RankContext) -> None:
    geometry, ledger = trial.geometry, Ledger(trial, trial.open())
    if wanted := trial.params.get("rows"):
        batches = list(boundaries.row_counts(geometry, 1, wanted, np.random.default_rng(trial.seed)))
    else:
        # In one of the two, the last expert is the busiest.
        batches = [counts_of(trial), np.sort(counts_of(trial))]
    for number, counts in enumerate(batches):
        ledger.add(whole_rows(geometry, counts, trial.seed + number, len(batches)))
        trial.tick()
    ledger.judge()
