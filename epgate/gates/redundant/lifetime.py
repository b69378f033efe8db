"""Is a buffer destroyed exactly once, newest first, and still owned after a `destroy` that raised?"""

from collections.abc import Iterator

from epgate.gates import lifetime
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.redundant.flights import Whole
from epgate.gates.redundant.inputs import sized, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded


def cases(setting: CaseBuilder) -> Iterator[Case]:
    return (sized(setting, case.label) for case in lifetime.cases(setting))


def run(trial: RankContext) -> None:
    experts = wired(trial.scene)
    batch = wired_batch(trial.scene, experts)
    lifetime.play(trial, lambda subject: Whole(Loaded(trial, subject, experts.weights), batch).combine())
