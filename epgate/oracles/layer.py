"""A whole unsharded SwiGLU MoE layer in FP64, with its gradients written out by hand."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

# An expert's weights by id: [2I,H] with the gate half first, and [H,I]. Only experts in use are asked for.
ExpertWeights = Callable[[int], tuple[Tensor, Tensor]]


@dataclass
class Layer:
    out: Tensor  # [T,H]
    d_x: Tensor  # [T,H]
    d_weights: Tensor  # [T,K]
    # By expert. An idle expert has no entry: its gradient is exactly zero.
    d_gate_up: dict[int, Tensor] = field(default_factory=dict)
    d_down: dict[int, Tensor] = field(default_factory=dict)


def moe_layer(x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, grad: Tensor) -> tuple[Layer, Layer]:
    """The layer's values for output gradient `grad`, and their magnitudes.

    A magnitude is the same sum over the absolute values of its terms, taking each expert's output and
    activations as given. If every term has relative error at most d, the sum's error is at most d times it.
    """
    x, weights, grad = x.double(), weights.double(), grad.double()
    value, size = (Layer(torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weights)) for _ in range(2))
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        w_gate_up, w_down = (w.double() for w in experts(expert))
        rows, share, g = x[token], weights[token, slot, None], grad[token]
        gate, up = (rows @ w_gate_up.T).chunk(2, dim=1)
        sigmoid = torch.sigmoid(gate)
        act = gate * sigmoid * up
        y = act @ w_down.T
        slopes = torch.cat([up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid], dim=1)
        for layer, f in ((value, torch.positive), (size, torch.abs)):
            d_y = f(g * share)
            d_pre = (d_y @ f(w_down)).repeat(1, 2) * f(slopes)
            layer.out.index_add_(0, token, f(y * share))
            layer.d_x.index_add_(0, token, d_pre @ f(w_gate_up))
            layer.d_weights[token, slot] = f(g * y).sum(dim=1)
            layer.d_gate_up[expert] = d_pre.T @ f(rows)
            layer.d_down[expert] = d_y.T @ f(act)
    return value, size
