"""With fewer slots than borrowed experts, is the answer still right?"""

from collections.abc import Iterator

import numpy as np

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import NotMeasured, RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.routing import Routes
from epgate.gates.redundant.calls import RedundantCall, exact_batch, require_slot_use
from epgate.gates.redundant.driver import narrow_experts
from epgate.gates.redundant.slots import probe

LOCAL_EXPERTS = 4


def cases(builder: CaseBuilder) -> Iterator[Case]:
    geometry = builder.geometry
    sizes = {
        "experts": builder.experts(max(geometry.experts, LOCAL_EXPERTS * builder.world, 2 * geometry.top_k)),
        "max_tokens": max(min(geometry.max_tokens, 128), 2 * LOCAL_EXPERTS),
        **narrow_experts(builder),
    }
    yield builder.case("one slot", sizes=sizes, slots=1)


def _spread_thin(context: RankContext, starved: int) -> Routes:
    """One rank's experts get nothing and all others the same, so that it must borrow many to fill its share."""
    geometry = context.geometry
    homes = np.arange(geometry.experts) // (geometry.experts // context.world)
    others = np.random.default_rng([context.seed, starved]).permutation(np.flatnonzero(homes != starved))
    ids = np.resize(others, (context.world * geometry.max_tokens, geometry.top_k))
    return Routes(ids, np.full(context.world, geometry.max_tokens))


def run(context: RankContext) -> None:
    if context.world == 1:
        raise NotMeasured("one rank has nobody to borrow from")
    asked, plans = context.params["slots"], []
    instance = Instance(context, slots=asked)
    # The second layer borrows the same experts as the first, and the third others.
    for step, starved in enumerate((0, 0, context.world - 1)):
        context.check.step = step
        batch = exact_batch(context.spec.reseeded(step), _spread_thin(context, starved))
        call = RedundantCall(instance, batch)
        context.check.that(
            "setup", call.layer.slots == asked, f"built with slots={asked}, it has {call.layer.slots} slots"
        )
        plans.append(probe(call))
        context.tick()
    require_slot_use(context, plans)
    if not any(groups.without_slot for groups in plans) and not context.check.findings:
        raise NotMeasured("no rank borrowed more experts than it has slots")
