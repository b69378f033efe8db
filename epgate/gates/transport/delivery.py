"""Does every row arrive once, unchanged, at the right expert, and come back weighted?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import batch_of, run_case

batch, run = batch_of, run_case


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for draw in builder.draws(3):
        yield builder.case(f"draw {draw.number}", draw, values="noise" if draw.number % 2 else "exact")
