"""Experts with one term in every sum, so that an output shows one activation and nothing else.

Channel c reads its gate from column c and its up value from column c + C, and writes to column c.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.chunks import CPU, Ints
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.form import shapes
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.subjects.protocols import Geometry


def width(geometry: Geometry) -> int:
    """C: how many channels one token can try."""
    return min(geometry.intermediate, geometry.hidden // 2)


def zero_weights(geometry: Geometry, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    gate_up = torch.zeros(count, *shapes(geometry)["w_gate_up"], dtype=torch.bfloat16, device=device)
    return gate_up, gate_up.new_zeros(count, geometry.hidden, geometry.intermediate)


def diagonal_batch(geometry: Geometry, routes: Routes, x: Tensor, weights: Tensor, factors: Tensor) -> ExpertBatch:
    """`x` [G,2,C] holds gates and up values, `factors` [3,C] the three projections' weights, alike in all experts.

    One slot of each token gets its entry of `weights` [G], and the rest zero. The output's gradient is 1.
    """
    tokens, _, count = x.shape

    def experts(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        (gate_up, down), at = zero_weights(geometry, len(some), device), torch.arange(count, device=device)
        gate_up[:, at, at], up, down[:, at, at] = factors.to(down)
        if geometry.activation.gated:
            gate_up[:, geometry.intermediate + at, count + at] = up
        return gate_up, down

    chosen = torch.arange(geometry.top_k) == torch.arange(tokens)[:, None] % geometry.top_k
    return ExpertBatch(
        routes=routes,
        weights=chosen * weights.float()[:, None],
        x=rows.table(torch.nn.functional.pad(x.flatten(1), (0, geometry.hidden - 2 * count))),
        grad=rows.constant(1.0, geometry.hidden),
        experts=experts,
    )


def pairs_of(call: Call[Any]) -> Tensor:
    """FP64 [n,2,C]: a diagonal batch's `x`, for this rank's intact tokens."""
    count, x = width(call.geometry), rows.rows_at(call.batch.x, call.tokens[call.intact.numpy()], CPU)
    return x[:, : 2 * count].double().reshape(len(x), 2, count)


def factors_of(call: Call[Any]) -> Tensor:
    """FP64 [3,C]: a diagonal batch's `factors`. With no gate, the second row is the first."""
    geometry, at = call.geometry, torch.arange(width(call.geometry), device=call.device)
    (gate_up,), (down,) = call.batch.experts(np.array([call.batch.routes.ids.max(initial=0)]), call.device)
    up = gate_up[geometry.intermediate + at, len(at) + at] if geometry.activation.gated else gate_up[at, at]
    return torch.stack([gate_up[at, at], up, down[at, at]]).cpu().double()
