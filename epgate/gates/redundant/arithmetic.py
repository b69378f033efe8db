"""Is the sum the declared program, under a plan that moves the experts?"""

from collections.abc import Iterator

from epgate.gates import arithmetic
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.redundant.inputs import sized, wired
from epgate.gates.redundant.loaded import Loaded
from epgate.gates.redundant.plan import scripted_trip


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for case in arithmetic.cases(setting):
        yield sized(setting, case.label, case.draw, vars(case.geometry), **case.params)


def run(trial: RankContext) -> None:
    scripted_trip(Loaded(trial, trial.open(), wired(trial.scene).weights), arithmetic.batch(trial.scene))
