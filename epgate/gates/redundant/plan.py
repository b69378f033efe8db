"""Are routes conserved, ranks balanced, segments within capacity, and slots listed exactly when they are used?"""

from collections.abc import Iterator

from epgate.gates.batch import Batch, random_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.redundant.flights import Stepwise
from epgate.gates.redundant.inputs import sized, wired
from epgate.gates.redundant.loaded import Loaded


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for draw in setting.draws(1):
        yield sized(setting, f"draw {draw.number}", draw)


def scripted_trip(loaded: Loaded, batch: Batch, *, prefetch: bool = False) -> None:
    """Dispatch and combine, with the gate's rows in place of the subject's experts."""
    flight = Stepwise(loaded, batch)
    flight.dispatch()
    if prefetch:
        flight.prefetch()
    flight.script()
    flight.combine()


def run(trial: RankContext) -> None:
    scripted_trip(Loaded(trial, trial.open(), wired(trial.scene).weights), random_batch(trial.scene))
