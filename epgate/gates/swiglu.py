"""With real SwiGLU experts between dispatch and combine, does the layer match the unsharded one?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from epgate.gates import fields, wire
from epgate.gates.batch import random_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.placement import expert_ranks
from epgate.gates.round_trip import gradients_if_any
from epgate.gates.transport_flight import TransportFlight
from epgate.oracles.bounds import growth
from epgate.oracles.layer import ExpertWeights, moe_layer

# No transport sees the intermediate size, and a production one would need gigabytes of FP64 weights.
MOST_INTERMEDIATE = 8
MOST_TOKENS = 6


def cases(setting: CaseBuilder) -> Iterator[Case]:
    yield setting.case("layer", sizes={"max_tokens": min(setting.geometry.max_tokens, MOST_TOKENS)})


def _weights(seed: int, hidden: int, inner: int) -> ExpertWeights:
    """Positive, so that no sum cancels and the bound stays a few roundings wide; spiky, so that all columns differ."""
    generator = torch.Generator().manual_seed(seed)
    gate_up, down = (
        torch.rand(shape, generator=generator).double() ** 16 for shape in ((2 * inner, hidden), (hidden, inner))
    )
    return cache(lambda e: (gate_up.roll(e, 1) * (1 + e % 7) / hidden, down.roll(-e, 0) * (1 + e % 5)))


def _experts(rows: Tensor, labels: Tensor, parameters: dict[int, tuple[Tensor, ...]]) -> Tensor:
    """In FP64 and rounded once, so that all other error is the transport's. Padding gives NaN."""
    picks = [(labels == expert).nonzero().flatten() for expert in parameters]
    results = []
    for pick, (w_gate_up, w_down) in zip(picks, parameters.values(), strict=True):
        gate, up = (rows[pick].double() @ w_gate_up.T).chunk(2, dim=1)
        results.append((torch.nn.functional.silu(gate) * up) @ w_down.T)
    return torch.full_like(rows, float("nan")).index_copy(0, torch.cat(picks), torch.cat(results).bfloat16())


def run(trial: RankContext) -> None:
    geometry, check, wants = trial.geometry, trial.check, gradients_if_any(trial)
    inner = min(geometry.intermediate, MOST_INTERMEDIATE)
    trial.notes.add(f"experts of intermediate size {inner}, {geometry.max_tokens} tokens a rank")
    plain = random_batch(trial.scene)
    batch = replace(plain, x=fields.positive(plain.x), grad=fields.positive(plain.grad))
    weights_of = _weights(trial.seed, geometry.hidden, inner)
    subject = trial.open()
    flight = TransportFlight(trial, subject, batch, wants)
    flight.dispatch()

    here = flight.homes == trial.rank
    # Even a starved rank runs one expert, on no rows, as a real layer would: that keeps it in the graph.
    local = {int(np.argmax(expert_ranks(trial, subject) == trial.rank)), *flight.ids[here].tolist()}
    parameters = {e: tuple(w.clone().requires_grad_(bool(wants)) for w in weights_of(e)) for e in sorted(local)}
    rows = wire.values(trial.declared.wire, flight.rows).cpu()
    outputs = _experts(rows, flight.row_experts.cpu(), parameters).to(trial.device)
    out = trial.call("combine", subject.combine, outputs, flight.handle)
    if not check.tensor("combine", "the output", out, flight.x.shape, torch.bfloat16):
        raise Abandoned
    check.output(out)

    def x_of(tokens: np.ndarray) -> Tensor:
        return wire.as_sent(trial.declared.wire, batch.x(tokens, 0 * tokens))

    grad, k = flight.own(batch.grad), geometry.top_k
    value, size = moe_layer(x_of(flight.mine), flight.slots.ids, flight.slots.weights, weights_of, grad)
    # A term is rounded by its expert, then as a product and in partial sums, or else once for each addition.
    roundings = 1 + (k if trial.declared.reduction == "bf16_by_expert" else 3)
    slack = size.out * growth(bf16=roundings, fp32=k + 3)
    check.near("combine", "the layer's output", out, value.out, slack, flight.at_token)
    if not wants:
        return
    if not check.that("backward", out.requires_grad, "the output is cut off from autograd"):
        raise Abandoned
    trial.call("backward", torch.autograd.backward, out, grad.to(trial.device))
    if (d_x := flight.gradient_of("x", flight.x)) is not None:
        slack = size.d_x * growth(bf16=k + 1, fp32=k + 2)
        check.near("backward", "the gradient of x", d_x, value.d_x, slack, flight.at_token)
    if (d_weights := flight.gradient_of("weights", flight.weights)) is not None:
        slack = size.d_weights * growth(bf16=1, fp32=geometry.hidden + 1)
        what = "the gradient of the routing weights"
        check.near("backward", what, d_weights, value.d_weights, slack, axes("token", "slot"))

    senders = np.flatnonzero(here.any(axis=1))
    ids = torch.from_numpy(np.where(here, flight.ids, -1)[senders])
    value, size = moe_layer(x_of(senders), ids, batch.weights[senders], weights_of, batch.grad(senders, 0 * senders))
    for expert, pair in parameters.items():
        for name, weight in zip(("d_gate_up", "d_down"), pair, strict=True):
            zeros = torch.zeros_like(weight)
            exact, most = (getattr(layer, name).get(expert, zeros) for layer in (value, size))
            got = zeros if weight.grad is None else weight.grad
            what = f"expert {expert}'s {name}"
            check.near("backward", what, got, exact, most * growth(bf16=1, fp32=2), axes("row", "column"))
