"""Is the sum right in any order of the rows, and among poisoned padding?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import batch_of, run_case
from epgate.gates.inputs.scripted import LAYOUTS

batch, run = batch_of, run_case


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for draw in builder.draws(3):
        for layout in LAYOUTS:
            values = "noise" if draw.number else "exact"
            yield builder.case(f"draw {draw.number}, rows {layout}", draw, values=values, layout=layout)
