"""Does backward add both weight gradients into `main_grad` in FP32, and refuse a buffer of another shape?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.common.microbatches import split
from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.context import RankContext, SubjectError
from epgate.gates.core.driver import Instance
from epgate.gates.core.snapshot import Snapshot
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.call import ExpertCall, set_main_grad
from epgate.gates.experts.form import shapes
from epgate.gates.experts.reference import Reference, unit_of
from epgate.gates.experts.whole import Steps, whole_batch
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import routes_of
from epgate.gates.inputs.sizes import model_widths, oblong, small
from epgate.gates.inputs.views import VIEWS
from epgate.gates.wgrad.accumulator import ROOM, START, Accumulator
from epgate.oracles.experts import EXPERT_WEIGHTS
from epgate.subjects.protocols import ceil_div

TOKENS = 200  # in the world
STEPS = Steps(up=Steps.gate)  # both halves of the first projection's gradient then step by the same unit


def cases(builder: CaseBuilder) -> Iterator[Case]:
    tokens = ceil_div(TOKENS, builder.world)
    yield builder.case("three microbatches", RoutingSample("empty-experts"), model_widths(builder, TOKENS))
    for routing in ("balanced", "hot-expert", "all-empty"):
        yield builder.case(f"H = I, {routing}", RoutingSample(routing), small(builder, tokens), again=True)
    for layout in VIEWS:
        yield builder.case(f"main_grad {layout}", None, small(builder, tokens), layout=layout)
    for name in EXPERT_WEIGHTS:
        yield builder.case(f"{name}.main_grad transposed", None, oblong(builder, tokens), transposed=name)


def run(context: RankContext) -> None:
    instance = Instance(context)
    batch = _wide_sums(instance, whole_batch(context.spec, routes_of(context.spec), STEPS).placed(instance.homes))
    if name := context.params.get("transposed"):
        _refuses_transposed(instance, batch, name)
    elif "layout" in context.params:
        with context.right_or_refused(context.case.label):
            _accumulates(instance, batch)
    else:
        first = _accumulates(instance, batch)
        if context.params.get("again"):  # an optimizer may give the same weights a new buffer
            context.check.step = 1
            _accumulates(instance, batch, first)


def _unit(instance: Instance, batch: ExpertBatch, name: str) -> Tensor:
    """That of a buffer's starting values, by row."""
    wiring, device = batch.wiring, instance.context.device
    unit = torch.as_tensor(unit_of(wiring, name, instance.geometry, device) if wiring else 1.0, device=device)
    # Beside a large start, FP32 would round an addend that is no whole number.
    return unit.float() / (START if wiring and name in wiring.inexact else 1)


def _wide_sums(instance: Instance, batch: ExpertBatch) -> ExpertBatch:
    """Each token's own arithmetic stays exact in BF16, but a sum over tokens needs twice the bits."""
    reference, largest = Reference([batch], instance.geometry, instance.context.device), 1.0
    exact = [name for name in EXPERT_WEIGHTS if not (batch.wiring and name in batch.wiring.inexact)]
    for expert in torch.from_numpy(np.unique(batch.routes.ids[batch.routes.ids >= 0])):
        sizes = (float((reference.size(name, expert[None]) / _unit(instance, batch, name)).max()) for name in exact)
        largest = max([largest, *sizes])
    bits = np.random.default_rng([instance.context.seed, 19]).choice([0, 0, 4, 8, 9], len(batch.weights))
    scales = torch.from_numpy(np.exp2(np.minimum(bits, int(np.log2(ROOM / largest)))))
    return replace(batch, grad=rows.scaled(batch.grad, scales))


def _buffers(instance: Instance, batch: ExpertBatch, transposed: str = "") -> dict[str, Accumulator]:
    context, found = instance.context, {}
    for name in EXPERT_WEIGHTS:
        shape, unit = shapes(instance.geometry)[name], _unit(instance, batch, name)
        if name == transposed:
            shape, unit = shape[::-1], unit.min()
        found[name] = Accumulator((len(instance.local), *shape), unit, context.seed, context.device)
    return found


def _accumulates(instance: Instance, batch: ExpertBatch, earlier: ExpertCall | None = None) -> ExpertCall:
    check, buffers, parts = instance.check, _buffers(instance, batch), split(batch)
    first = ExpertCall(instance, parts[0], instance.gradients())
    if earlier:
        first.present = lambda name, tensor: earlier.given[name] if name in EXPERT_WEIGHTS else tensor
    second, third = (ExpertCall(instance, part, instance.gradients(), first) for part in parts[1:])
    view = VIEWS.get(instance.context.params.get("layout", ""), lambda tensor: tensor)
    first.main_grads, first.rigid = {name: view(buffer.tensor) for name, buffer in buffers.items()}, True
    before = {name: Snapshot(tensor) for name, tensor in first.main_grads.items()}
    try:
        first.forward()
        second.forward().backward()
        first.backward()
        third.forward().backward()
    except SubjectError as error:
        for name, tensor in first.main_grads.items() if error.is_refusal else ():
            check.same("backward", f"{name}.main_grad, written before the refusal,", Snapshot(tensor), before[name])
        raise
    for name, buffer in buffers.items():
        buffer.check(check, "backward", f"{name}.main_grad")
        buffer.take_away_start(first.main_grads[name])
    for call in (first, second, third):
        # The gradients by token are scaled, so their units are not the batch's.
        call.results.pop("x", None)
        call.results.pop("weights", None)
        call.judge()
    return first


def _refuses_transposed(instance: Instance, batch: ExpertBatch, wrong: str) -> None:
    for stored_so in (True, False):
        call, buffers = ExpertCall(instance, batch, instance.gradients()), _buffers(instance, batch, wrong * stored_so)
        for name, buffer in buffers.items():
            set_main_grad(call.stack(name), buffer.tensor.mT if name == wrong and not stored_so else buffer.tensor)
        what = f"a {wrong}.main_grad with its last two axes exchanged"
        instance.context.refuses("backward", what, lambda call=call: call.forward().backward())
        for name, buffer in buffers.items():
            buffer.check_intact(instance.check, f"{name}.main_grad")
