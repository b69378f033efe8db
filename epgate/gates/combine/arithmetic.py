"""Is the sum the declared program, and no neighbour of it?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import batch_of, driver_of, run_case
from epgate.gates.inputs.scripted import WITNESS_TOKENS
from epgate.gates.inputs.sizes import at_most
from epgate.gates.inputs.witnesses import FAMILIES
from epgate.subjects.protocols import ceil_div

PRODUCTION_WIDTHS = (2880, 4096, 7168)
LONG_SUM = 8  # a short sum cannot tell a BF16 accumulator from a legal rounding

batch, run = batch_of, run_case


def cases(builder: CaseBuilder) -> Iterator[Case]:
    kind, geometry = builder.declared.kind, builder.geometry
    tokens = max(at_most(builder, 128)["max_tokens"], ceil_div(WITNESS_TOKENS, builder.world))
    sizes = {**driver_of(kind).sizes("arithmetic", builder), "max_tokens": tokens}
    for family in FAMILIES:
        yield builder.case(family, sizes=sizes, values=family, wants=family in ("lone", "cancelling"))
    if geometry.top_k < LONG_SUM:
        longer = {**sizes, "top_k": LONG_SUM, "experts": builder.experts(max(LONG_SUM, geometry.experts))}
        for family in ("swamping", "cancelling"):
            yield builder.case(f"{family}, K={LONG_SUM}", sizes=longer, values=family)
    if kind == "combine":
        for hidden in sorted({builder.width(hidden) for hidden in PRODUCTION_WIDTHS}):
            for family in ("residual", "cancelling", "double-rounding", "ties"):
                yield builder.case(f"{family}, H={hidden}", sizes={**sizes, "hidden": hidden}, values=family)
