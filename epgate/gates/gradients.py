"""Is every gradient right, element by element, with exact zeros where nothing flowed?"""

from collections.abc import Iterator

from epgate.gates.batch import Batch, exact_batch, random_batch
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import RankContext
from epgate.gates.flight import BOTH
from epgate.gates.round_trip import round_trip


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for draw in setting.draws(3 if setting.routing == "dropped-slots" else 2):
        yield setting.case(f"draw {draw.number}", draw, exact=draw.number % 2 == 0, wants=BOTH)
    if setting.routing == "balanced":
        yield setting.case("frozen router", exact=True, wants=["rows"])
        yield setting.case("frozen input", exact=True, wants=["weights"])
        if setting.declared.kind == "combine":
            for hidden in sorted({setting.width(4096), setting.width(7168)}):
                yield setting.case(f"H={hidden}", sizes={"hidden": hidden}, exact=False, wants=BOTH)


def batch(scene: InputSpec) -> Batch:
    return (exact_batch if scene.case.params["exact"] else random_batch)(scene)


def run(trial: RankContext) -> None:
    round_trip(trial, batch(trial.scene))
