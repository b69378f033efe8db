"""Does each token get a valid top-k, with the right weights for those experts?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import run_case
from epgate.gates.router.batch import BIASES, CHOICES

TOKENS = 192  # a wrong rule for groups or a wrong bias changes the choice of only some tokens

run = run_case


def cases(builder: CaseBuilder, wants: bool = False) -> Iterator[Case]:
    geometry = builder.geometry
    yield builder.case("the run's own tokens", values="ordinary", wants=wants)
    if builder.routing == "all-empty":
        return
    for values in (*CHOICES, *(BIASES if geometry.router.bias else ())):
        tokens = builder.tokens(max(TOKENS, 2 * geometry.experts))
        yield builder.case(values, sizes={"max_tokens": tokens}, values=values, wants=wants)
