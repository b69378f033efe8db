"""Do replica gradients reach home exactly once, and are the slots clear for the next microbatch?"""

from collections.abc import Iterator

from epgate.gates.common.microbatches import recomputed
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.sizes import at_most
from epgate.gates.redundant.calls import RedundantCall, exact_batch, forcing, require_slot_use
from epgate.gates.redundant.driver import narrow_experts
from epgate.oracles.experts import DIFFERENTIABLE, EXPERT_WEIGHTS


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for draw in builder.draws(1):
        yield builder.case(f"draw {draw.number}", draw)
    if builder.routing == "skewed":
        sizes = {**at_most(builder, 128), **narrow_experts(builder)}
        yield builder.case("two layers, then one more microbatch under activation recompute", None, sizes, layers=True)
        yield builder.case("frozen input and router", None, sizes, wants=EXPERT_WEIGHTS)


def run(context: RankContext) -> None:
    instance, spec, wants = Instance(context), context.spec, context.params.get("wants", DIFFERENTIABLE)
    calls = [first := RedundantCall(instance, exact_batch(spec), wants).forward()]
    if context.params.get("layers"):
        # Where layers share their slots, the first layer's copies are gone by the time of its backward.
        calls.append(RedundantCall(instance, exact_batch(spec.reseeded(1), forcing(spec)), wants).forward().backward())
    first.backward()
    context.tick()
    context.check.step = 1
    if context.params.get("layers") or not first.steps.groups.slots_used:
        later = RedundantCall(instance, exact_batch(spec, forcing(spec)), wants, after=first)
        if context.params.get("layers"):
            recomputed(later, reentrant=False)
        else:
            calls.append(later.forward().backward())
    for call in calls:
        call.judge()
    require_slot_use(context, [call.steps.groups for call in calls])
