"""Is every code read rightly and with its own scale, in every shape of grid and at every size of tile?"""

from collections.abc import Iterator

from epgate.gates.block.driver import sized as block_sizes
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import run_case
from epgate.gates.inputs.sizes import describe, fitted
from epgate.subjects.protocols import ceil_div

# H and I. In blocks of 128: square grids for gate and up and for down, where no shape check sees a transpose; ragged
# last blocks; and a block that gate and up share.
GRIDS = ((256, 128), (256, 256), (288, 160), (200, 72))
TOKENS = (1, 2, 3, 4, 8, 16, 24, 48, 96, 160)  # in the world: tuned configurations change between these

run = run_case


def cases(builder: CaseBuilder) -> Iterator[Case]:
    def sized(what: str, values: str, hidden: int, inner: int, experts: int, tokens: int) -> tuple[str, Case]:
        sizes = fitted(builder, hidden, inner, experts, 2, ceil_div(tokens, builder.world))
        label = f"{what}, {describe(sizes)}"
        return label, builder.case(label, None, sizes, values=values)

    yield builder.case("every code, at the run's sizes", values="every code")
    if builder.declared.kind == "block":
        for hidden, inner, tokens in (*((*grid, 24) for grid in GRIDS), (256, 256, 1), (256, 256, 2)):
            sizes = block_sizes(builder, hidden, inner, tokens)
            yield builder.case(f"every code, H={hidden}, I={inner}, T={tokens}", None, sizes, values="every code")
        return
    listed = [sized("every code", "every code", 256, 128, 8, 600), sized("saturation", "saturating", 256, 128, 2, 128)]
    for grid in GRIDS:
        listed += [sized("whole numbers", "exact", *grid, 3, 9), sized("every code", "every code", *grid, 4, 96)]
    listed += [sized("whole numbers", "exact", 256, 256, 2, tokens) for tokens in TOKENS]
    yield from dict(listed).values()
