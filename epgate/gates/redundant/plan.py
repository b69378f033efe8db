"""Are routes conserved, ranks balanced, segments within capacity, and slots listed exactly when they are used?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import run_case

run = run_case


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for draw in builder.draws(1):
        yield builder.case(f"draw {draw.number}", draw, values="noise")
