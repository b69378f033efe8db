"""Does every row arrive once, unchanged, at the right expert, and come back weighted?"""

from collections.abc import Iterator

from epgate.gates.batch import Batch, random_batch, sharp_batch
from epgate.gates.case import Case, Scene, Setting
from epgate.gates.combine_flight import LAYOUTS
from epgate.gates.round_trip import round_trip
from epgate.gates.trial import Trial


def cases(setting: Setting) -> Iterator[Case]:
    for draw in setting.draws(3):
        if setting.declared.kind == "transport":
            yield setting.case(f"draw {draw.number}", draw, sharp=draw.number % 2 == 0)
        else:
            for layout in LAYOUTS:
                yield setting.case(f"draw {draw.number}, rows {layout}", draw, sharp=draw.number == 0, layout=layout)


def batch(scene: Scene) -> Batch:
    return (sharp_batch if scene.case.params["sharp"] else random_batch)(scene)


def run(trial: Trial) -> None:
    round_trip(trial, batch(trial.scene))
