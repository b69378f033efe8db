"""Is every gradient right, element by element, with exact zeros where nothing flowed?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import batch_of, driver_of, run_case
from epgate.gates.inputs.sizes import at_most

batch, run = batch_of, run_case


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for draw in builder.draws(3 if builder.routing == "dropped-slots" else 2):
        yield builder.case(
            f"draw {draw.number}", draw, values="noise" if draw.number % 2 else "whole numbers", wants=True
        )
    if builder.routing == "balanced":
        for label, name in zip(
            ("frozen router", "frozen input"), driver_of(builder.declared.kind).differentiable, strict=True
        ):
            yield builder.case(label, values="whole numbers", wants=[name])
        if builder.declared.kind == "combine":
            for hidden in sorted({builder.width(4096), builder.width(7168)}):
                yield builder.case(
                    f"H={hidden}", sizes={"hidden": hidden, **at_most(builder, 128)}, values="noise", wants=True
                )
