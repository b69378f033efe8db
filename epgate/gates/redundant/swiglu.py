"""On weights that reach the curve of SiLU, do the output and every gradient match the unsharded layer?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.check import Bounded, axes
from epgate.gates.core.chunks import CPU, Ints
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import routes_of
from epgate.gates.inputs.sizes import at_most
from epgate.oracles.bounds import growth
from epgate.oracles.combine import narrowed
from epgate.oracles.layer import Layer, moe_layer
from epgate.subjects.protocols import round_up

TAPS = 16  # non-zero weights in a row of gate or up
# Roundings to BF16 that a term may meet. Forward: the sigmoid, SiLU, the product with up, the weighted row, and one
# rank's partial sum. Backward has the gradient of each of those, and may add a token's slots in BF16.
FORWARD, BACKWARD = 5, 10


def cases(builder: CaseBuilder) -> Iterator[Case]:
    # The FP64 layer is dear, so it gets few experts.
    geometry, inner = builder.geometry, round_up(32, builder.declared.limits.intermediate_multiple)
    experts = min(geometry.experts, builder.experts(2 * max(builder.world, geometry.top_k)))
    sizes = {"experts": experts, "intermediate": min(geometry.intermediate, inner), **at_most(builder, 24)}
    yield builder.case("curved experts", None, sizes)


def _curved(spec: InputSpec, experts: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
    """On small whole numbers, gate and up are exact halves, and each output is one activation times one weight."""
    hidden, intermediate = spec.geometry.hidden, spec.geometry.intermediate
    w_gate_up = np.zeros((len(experts), 2 * intermediate, hidden), np.float32)
    w_down = np.zeros((len(experts), hidden, intermediate), np.float32)
    for expert, gate_up, down in zip(experts.tolist(), w_gate_up, w_down, strict=True):
        rng, taps = np.random.default_rng([spec.seed, expert]), (2 * intermediate, TAPS)
        np.put_along_axis(gate_up, rng.integers(hidden, size=taps), rng.integers(2, size=taps) - 0.5, axis=1)
        down[np.arange(hidden), rng.integers(intermediate, size=hidden)] = 2.0 ** rng.integers(-2, 2, hidden)
    return torch.from_numpy(w_gate_up).to(device, torch.bfloat16), torch.from_numpy(w_down).to(device, torch.bfloat16)


def _oracle(batch: ExpertBatch, tokens: Ints, ids: Ints) -> tuple[Layer, Layer]:
    def expert(number: int) -> tuple[Tensor, Tensor]:
        w_gate_up, w_down = batch.experts(np.array([number]), CPU)
        return w_gate_up[0], w_down[0]

    x, grad = (rows.rows_at(source, tokens, CPU) for source in (batch.x, batch.grad))
    return moe_layer(x, torch.from_numpy(ids), batch.weights[tokens], expert, grad)


def run(context: RankContext) -> None:
    instance, geometry, routes = Instance(context), context.geometry, routes_of(context.spec)
    batch = ExpertBatch(
        routes=routes,
        weights=torch.from_numpy(np.random.default_rng(context.seed).uniform(0.1, 1.5, routes.ids.shape)).float(),
        x=rows.integers(context.seed, geometry.hidden, 2),
        grad=rows.integers(context.seed + 1, geometry.hidden, 2),
        experts=partial(_curved, context.spec),
        literal=True,
    )
    if not context.declared.limits.fp32_routing_weights:  # the narrowing itself is for `arithmetic` to judge
        batch = replace(batch, weights=narrowed(batch.weights))
    call = instance.call(batch, wants=True).run(oracle=False)
    sums = geometry.hidden + 2 * geometry.intermediate + routes.ids.size

    def compare(stage: str, what: str, got: Tensor | None, exact: Tensor, size: Tensor, roundings: int) -> None:
        if got is not None:
            want = Bounded(exact, size * growth(bf16=roundings, fp32=sums))
            context.check.near(stage, what, got, want, axes("row", "column"))

    value, size = _oracle(batch, call.tokens, call.ids)
    # A subject that adds the slots in BF16 declares so.
    additions = geometry.top_k if context.declared.sums_in_bf16 else 0
    compare("experts", "the output", call.out, value.out, size.out, FORWARD + additions)
    if not call.wants:
        return
    got = call.results.get
    compare("backward", "the gradient of x", got("x"), value.d_x, size.d_x, BACKWARD + geometry.top_k)
    compare("backward", "the gradient of the routing weights", got("weights"), value.d_weights, size.d_weights, FORWARD)
    value, size = _oracle(
        batch, np.arange(len(routes.ids)), np.where(np.isin(routes.ids, instance.local), routes.ids, -1)
    )
    for at, expert in enumerate(instance.local.tolist()):
        for name, exact, most in (
            ("w_gate_up", value.d_gate_up, size.d_gate_up),
            ("w_down", value.d_down, size.d_down),
        ):
            if expert in exact:
                what = f"the gradient of expert {expert}'s {name}"
                compare("backward", what, call.results[name][at], exact[expert], most[expert], BACKWARD)
