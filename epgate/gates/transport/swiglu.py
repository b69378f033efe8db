"""With real SwiGLU experts between dispatch and combine, does the layer match the unsharded one?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import Bounded, axes
from epgate.gates.core.chunks import CPU, Ints
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs import rows
from epgate.gates.inputs.scripted import random_batch
from epgate.gates.inputs.sizes import at_most
from epgate.gates.transport import wire
from epgate.gates.transport.driver import DRIVER
from epgate.gates.transport.token_rows import TokenRowsCall
from epgate.oracles.bounds import growth
from epgate.oracles.layer import ExpertWeights, Layer, moe_layer

# No transport sees the intermediate size, and a production one would need gigabytes of FP64 weights.
MOST_INTERMEDIATE = 8
MOST_TOKENS = 6


def cases(builder: CaseBuilder) -> Iterator[Case]:
    yield builder.case("layer", sizes=at_most(builder, MOST_TOKENS))


def _weights(seed: int, hidden: int, inner: int) -> ExpertWeights:
    """Positive, so that no sum cancels and the bound stays a few roundings wide; spiky, so that all columns differ."""
    generator = torch.Generator().manual_seed(seed)
    gate_up, down = (
        torch.rand(shape, generator=generator).double() ** 16 for shape in ((2 * inner, hidden), (hidden, inner))
    )
    return cache(lambda e: (gate_up.roll(e, 1) * (1 + e % 7) / hidden, down.roll(-e, 0) * (1 + e % 5)))


def _experts(received: Tensor, labels: Tensor, parameters: dict[int, tuple[Tensor, ...]]) -> Tensor:
    """In FP64 and rounded once, so that all other error is the transport's. Padding gives NaN."""
    picks = [(labels == expert).nonzero().flatten() for expert in parameters]
    results = []
    for pick, (w_gate_up, w_down) in zip(picks, parameters.values(), strict=True):
        gate, up = (received[pick].double() @ w_gate_up.T).chunk(2, dim=1)
        results.append((torch.nn.functional.silu(gate) * up) @ w_down.T)
    return torch.full_like(received, float("nan")).index_copy(0, torch.cat(picks), torch.cat(results).bfloat16())


def _token_experts(received: Tensor, call: TokenRowsCall, parameters: dict[int, tuple[Tensor, ...]]) -> Tensor:
    """For one row a token: the weighted sum of its experts on this rank, in FP64 and rounded once."""
    ids = torch.from_numpy(call.row_ids)
    at, slots = (ids >= 0).nonzero(as_tuple=True)
    weights = call.row_weights.cpu()[at, slots, None].double()
    terms = _experts(received[at], ids[at, slots], parameters).double() * weights
    total = terms.new_zeros(received.shape).index_add(0, at, terms).bfloat16()
    return total.masked_fill((ids < 0).all(dim=1, keepdim=True), float("nan"))


def run(context: RankContext) -> None:
    geometry, check, instance = context.geometry, context.check, Instance(context)
    inner, k = min(geometry.intermediate, MOST_INTERMEDIATE), geometry.top_k
    context.notes.add(f"experts of intermediate size {inner}, {geometry.max_tokens} tokens a rank")
    batch = random_batch(context.spec).placed(instance.homes)
    batch = replace(batch, x=rows.positive(batch.x), grad=rows.positive(batch.grad))
    weights_of = _weights(context.seed, geometry.hidden, inner)

    def oracle(tokens: Ints, ids: Ints) -> tuple[Layer, Layer]:
        x, grad = (rows.rows_at(source, tokens, CPU) for source in (batch.x, batch.grad))
        return moe_layer(wire.as_sent(call.wire, x), torch.from_numpy(ids), call.applied[tokens], weights_of, grad)

    call = DRIVER.call(instance, batch, instance.gradients(), None)
    call.dispatch()
    # Even a starved rank runs one expert, on no rows, as a real layer would: that keeps it in the graph.
    local = sorted({int(instance.local[0]), *batch.routes.ids[call.due].tolist()})
    parameters = {e: tuple(w.clone().requires_grad_(bool(call.wants)) for w in weights_of(e)) for e in local}
    received = wire.values(call.wire, call.rows).cpu()
    if isinstance(call, TokenRowsCall):
        call.outputs = _token_experts(received, call, parameters).to(context.device)
    else:
        call.outputs = _experts(received, call.row_experts.cpu(), parameters).to(context.device)
    call.combine()
    check.output(call.out)
    value, size = oracle(call.tokens, call.kept)
    # A term is rounded by its expert, then as a product and in partial sums, or else once for each addition.
    roundings = 1 + (k if context.declared.sums_in_bf16 else 3) + isinstance(call, TokenRowsCall)
    want = Bounded(value.out, size.out * growth(bf16=roundings, fp32=k + 3))
    check.near("combine", "the layer's output", call.out, want, call.at_token)
    if call.wants:
        Call.backward(call)  # the scripted experts have no part in it
    call.judge(oracle=False)
    if (d_x := call.results.get("x")) is not None:
        want = Bounded(value.d_x, size.d_x * growth(bf16=k + 1, fp32=k + 2))
        check.near("backward", "the gradient of x", d_x, want, call.at_token)
    if (d_weights := call.results.get("weights")) is not None:
        # Behind a narrowed weight, the products and their sum may be rounded too.
        roundings = 1 if context.declared.limits.fp32_routing_weights else 3
        want = Bounded(value.d_weights, size.d_weights * growth(bf16=roundings, fp32=geometry.hidden + 1))
        check.near("backward", "the gradient of the routing weights", d_weights, want, call.at_slot)
    if not call.wants:
        return
    senders = np.flatnonzero(call.due.any(axis=1))
    value, size = oracle(senders, np.where(call.due, batch.routes.ids, -1)[senders])
    for expert, pair in parameters.items():
        for name, weight in zip(("d_gate_up", "d_down"), pair, strict=True):
            zeros = torch.zeros_like(weight)
            exact, most = (getattr(layer, name).get(expert, zeros) for layer in (value, size))
            got, want = zeros if weight.grad is None else weight.grad, Bounded(exact, most * growth(bf16=1, fp32=2))
            check.near("backward", f"expert {expert}'s {name}", got, want, axes("row", "column"))
