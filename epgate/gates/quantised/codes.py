"""Is every code read rightly and with its own scale, in every shape of grid and at every size of tile?"""

from collections.abc import Iterator

import numpy as np

from epgate.gates.block.driver import sized as block_sizes
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of, run_case
from epgate.gates.inputs.sizes import describe, fitted
from epgate.gates.quantised import resolution
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.subjects.protocols import ceil_div

# H and I. In blocks of 128: square grids for gate and up and for down, where no shape check sees a transpose; ragged
# last blocks; and a block that gate and up share.
RAGGED = 288, 160
GRIDS = ((256, 128), (256, 256), RAGGED, (200, 72))
TOKENS = (1, 2, 3, 4, 8, 16, 24, 48, 96, 160)  # in the world: tuned configurations change between these
# A kernel for decoding often reads codes and scales in its own way. One call shows little, so it gets several.
DECODING = (("every code", 1), ("every code", 2), ("every code", 8), ("saturating", 1))
_DECODED_TOKENS = 16  # over a case's calls


def cases(builder: CaseBuilder) -> Iterator[Case]:
    def sized(what: str, values: str, hidden: int, inner: int, experts: int, tokens: int) -> tuple[str, Case]:
        sizes = fitted(builder, hidden, inner, experts, 2, ceil_div(tokens, builder.world))
        label = f"{what}, {describe(sizes)}"
        return label, builder.case(label, None, sizes, values=values)

    is_block = builder.declared.kind == "block"
    yield builder.case("every code, at the run's sizes", values="every code")
    yield from resolution.cases(builder)
    if QUANTISED_FORMATS[builder.geometry.format].global_scale:
        for tokens in (1, 48):
            sizes = block_sizes(builder, 256, 128, tokens) if is_block else fitted(builder, 256, 128, 4, 2, tokens)
            yield builder.case(f"subnormal block scales, T={tokens}", None, sizes, values="subnormal scales")
    if is_block:
        for hidden, inner, tokens in (*((*grid, 24) for grid in GRIDS), (256, 256, 1), (256, 256, 2)):
            sizes = block_sizes(builder, hidden, inner, tokens)
            yield builder.case(f"every code, H={hidden}, I={inner}, T={tokens}", None, sizes, values="every code")
        return
    listed = [sized("every code", "every code", 256, 128, 8, 600), sized("saturation", "saturating", 256, 128, 2, 128)]
    for grid in GRIDS:
        listed += [sized("whole numbers", "exact", *grid, 3, 9), sized("every code", "every code", *grid, 4, 96)]
    listed += [sized("whole numbers", "exact", 256, 256, 2, tokens) for tokens in TOKENS]
    for values, tokens in DECODING:
        sizes = fitted(builder, *RAGGED, 4, 2, ceil_div(tokens, builder.world))
        label, calls = f"{values} while decoding, {describe(sizes)}", ceil_div(_DECODED_TOKENS, sizes["max_tokens"])
        listed.append((label, builder.case(label, None, sizes, values=values, calls=calls)))
    yield from dict(listed).values()


def run(context: RankContext) -> None:
    if context.params.get("resolution"):
        resolution.run(context)
        return
    if not (calls := context.params.get("calls")):
        run_case(context)
        return
    instance, each = Instance(context), context.geometry.max_tokens
    batch = batch_of(context.spec.resized(max_tokens=calls * each))
    for step, tokens in enumerate(np.arange(calls * each * context.world).reshape(calls, -1)):
        context.check.step = step
        instance.call(batch.take(tokens, np.full(context.world, each))).run()
        context.tick()
