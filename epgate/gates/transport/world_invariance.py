"""Are a token's bytes the same at every world size?

Where a run has several worlds, the supervisor compares the same tokens' bytes between them. Within one world the
gate imitates others: what a world size changes for a token is which of its experts share a rank, so the same terms
go to experts in the same order, spread over many ranks and then packed onto few. That gives the token other ids, on
which a free order may fairly depend, so a subject that declares no order is then sent sums that are exact in FP32.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from epgate.gates.common.invariance import publish
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.routing import dealt
from epgate.gates.inputs.scripted import witness_batch

TOKENS = 4
ADVICE = 'If that is meant, declare limits = {"world_invariant": False}'


def cases(builder: CaseBuilder) -> Iterator[Case]:
    sizes = {"hidden": builder.width(64), "max_tokens": TOKENS}
    yield builder.case("the same tokens on other ranks' experts", sizes=sizes, imitate=True)
    yield replace(builder.case("the same tokens at each world", sizes=sizes, imitate=False), across_worlds=True)


def run(context: RankContext) -> None:
    experts, k, rng = context.geometry.experts, context.geometry.top_k, np.random.default_rng(context.seed)
    imitate, steps = context.params["imitate"], np.arange(k)
    order = np.stack([rng.permutation(k) for _ in range(TOKENS)])
    # Each token's experts are another distance apart, so that some share a rank at one world and not at the next.
    apart = np.maximum(experts // k >> np.arange(TOKENS), 1)[:, None]
    placements = {"with its experts spread over the ranks": order * apart}
    if imitate:
        ends = np.where(steps < k // 2, steps, experts - k + steps)
        placements["with its experts packed together, as at a smaller world"] = order
        placements["with its experts at the two ends of the world"] = ends[order]

    free = imitate and context.declared.reduction == "any_order"
    pool = replace(witness_batch("below-one" if free else "cancelling", context.spec, dealt(order, 1)), literal=True)
    if free:  # 8 bits by 4, over five binades
        pool = replace(pool, weights=(pool.weights * 16).floor() / 16)
    instance, first = Instance(context), None
    for step, (how, ids) in enumerate(placements.items()):
        context.check.step = step
        batch = pool.with_ids(ids).take(np.tile(np.arange(TOKENS), context.world), np.full(context.world, TOKENS))
        out = instance.call(batch).run().out
        if first is None:
            first = out.clone()
            publish(context, first)
        else:
            what = f"the output of the same token as before, but {how},"
            context.check.bits("combine", what, out, first, axes("token", "column"), explain=lambda _: ADVICE)
