"""Is each output the scaled sum of its token's experts, plus the shared one, at the model's real sizes?"""

from collections.abc import Iterator

import numpy as np

from epgate.gates.block.gating import markers_for
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import batch_of, run_case
from epgate.gates.inputs.routing import covering_tokens, dealt


def cases(builder: CaseBuilder, wants: bool = False) -> Iterator[Case]:
    yield builder.case("sparse experts", wants=wants)
    if builder.routing == "balanced":
        yield builder.case("normal experts", values="ordinary", wants=wants)
        if wants:  # a marker for each token
            few = {"max_tokens": builder.tokens(min(builder.geometry.max_tokens, markers_for(builder.geometry)))}
            yield builder.case("one routed term", sizes=few, values="one routed term", wants=True)
        if builder.geometry.shared_intermediate:
            yield builder.case("one shared term", sizes={"max_tokens": 1}, values="one shared term", wants=wants)
        needed = covering_tokens(builder.geometry)
        tokens = builder.tokens(min(needed, markers_for(builder.geometry)))
        for first in range(0, needed, tokens):
            label = f"every expert, from {first * builder.geometry.top_k}"
            yield builder.case(label, sizes={"max_tokens": tokens}, first=first, wants=wants)


def run(context: RankContext) -> None:
    geometry, routes = context.geometry, None
    if "first" in context.params:  # neighbours, which lie in few groups
        slots = context.params["first"] * geometry.top_k + np.arange(geometry.max_tokens * geometry.top_k)
        routes = dealt(slots.reshape(-1, geometry.top_k) % geometry.experts, 1)
    run_case(context, batch_of(context.spec, routes=routes))
