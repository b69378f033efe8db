"""Does every row arrive once, unchanged, at the right expert, and come back weighted?"""

from collections.abc import Iterator

from epgate.gates.batch import Batch, random_batch, sharp_batch
from epgate.gates.combine_flight import LAYOUTS
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import RankContext
from epgate.gates.round_trip import round_trip


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for draw in setting.draws(3):
        if setting.declared.kind == "transport":
            yield setting.case(f"draw {draw.number}", draw, sharp=draw.number % 2 == 0)
        else:
            for layout in LAYOUTS:
                yield setting.case(f"draw {draw.number}, rows {layout}", draw, sharp=draw.number == 0, layout=layout)


def batch(scene: InputSpec) -> Batch:
    return (sharp_batch if scene.case.params["sharp"] else random_batch)(scene)


def run(trial: RankContext) -> None:
    round_trip(trial, batch(trial.scene))
