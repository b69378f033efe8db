"""Does each token reach its own experts, with its own weights? The experts are wired so that the output shows both."""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import run_case

run = run_case


def cases(builder: CaseBuilder) -> Iterator[Case]:
    tokens = {"max_tokens": builder.tokens(max(builder.geometry.max_tokens, 64))}
    for draw in builder.draws(3):
        yield builder.case(f"draw {draw.number}", draw, tokens, values="revealing")
    if builder.geometry.router.bias:
        for draw in builder.draws(2):
            yield builder.case(f"biases close together near 7, draw {draw.number}", draw, values="close biases")
