"""How far a sound SwiGLU layer may be from the FP64 one, element by element.

A sound layer sums each GEMM in FP32 or better, in any order, and may truncate there as tensor cores do. All else
may be rounded to BF16: products, GEMM results, each step of the activation, routing weights, and the running sums
over a token's slots and over an expert's rows. Routing weights may be applied before or after the down projection.
"""

import torch
from torch import Tensor

from epgate.oracles.bounds import growth
from epgate.oracles.layer import ExpertWeights, Layer

WHOLE = 256  # BF16 holds every whole number up to this
SATURATED = 64.0  # from here on sigmoid is 1 even in FP64, so SiLU is the identity and its slope is 1
FAST_SIGMOID = 2.0**-11  # kernels build sigmoid on the hardware's tanh, whose error is at most this
_STEEPEST, _MOST_CURVED = 1.1, 0.5  # the largest first and second derivatives of SiLU

# BF16 roundings that one term can meet, besides those of the sum over slots or rows.
_GEMM = 2  # the product, and the result
_WEIGHT = 2  # narrowing a routing weight, and multiplying by it
_FORWARD = 1 + _WEIGHT + _GEMM  # from SiLU's result to the output
_BACKWARD = _WEIGHT + _GEMM + 2 + _GEMM + 1  # from the output's gradient, through two products, to gate plus up


def silu(gate: Tensor, spread: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """SiLU, and the most that a computed one differs from it when its argument is off by `spread`."""
    value = gate * torch.sigmoid(gate)
    moved = _STEEPEST * spread
    # Exponential, sum, reciprocal, product.
    return value, moved + growth(bf16=4) * (value.abs() + moved) + FAST_SIGMOID * (gate.abs() + spread)


def silu_slope(gate: Tensor, spread: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """The same for SiLU's derivative, s + g s (1 - s), whose subtraction magnifies the error of the sigmoid s."""
    sigmoid, largest, reach = torch.sigmoid(gate), torch.sigmoid(gate + spread), gate.abs() + spread
    from_sigmoid = (growth(bf16=3) * largest + FAST_SIGMOID) * (1 + reach)
    from_rest = growth(bf16=6) * largest * (1 + reach * torch.sigmoid(spread - gate))
    return sigmoid * (1 + gate * (1 - sigmoid)), _MOST_CURVED * spread + from_sigmoid + from_rest


def whole_slack(size: Tensor, unit: Tensor | float, addends: int) -> Tensor:
    """For a sum of whole multiples of `unit`, whose magnitudes add up to `size`, with every gate 0 or saturated.

    Up to 256 units, no product and no partial sum needs more than 8 bits, so every program is exact.
    """
    # Both projections count here, and one more rounding covers all that FP32 loses in sums this short.
    error = growth(bf16=min(2 * _GEMM + _BACKWARD + addends + 1, 2**14))
    return size * (size > WHOLE * unit) * error


def layer_slack(x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights, grad: Tensor) -> Layer:
    """For any finite input that does not underflow: the most that each value of `moe_layer` may be off."""
    x, weights, grad = x.double(), weights.double().abs(), grad.double().abs()
    hidden, slots = x.shape[1], ids.shape[1]
    slack = Layer(torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weights))
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        w_gate_up, w_down = (w.double() for w in experts(expert))
        rows, share, g = x[token], weights[token, slot, None], grad[token]
        gate, up = (rows @ w_gate_up.T).chunk(2, dim=1)
        rows, w_gate_up, w_down = rows.abs(), w_gate_up.abs(), w_down.abs()
        gate_error, up_error = (rows @ w_gate_up.T * growth(bf16=_GEMM, fp32=2 * hidden)).chunk(2, dim=1)
        (act, act_error), (slope, slope_error) = silu(gate, gate_error), silu_slope(gate, gate_error)

        # Each factor at its true size, and at the largest that a sound layer can make of it.
        act, slope, up = act.abs(), slope.abs(), up.abs()
        forward = act * up, (act + act_error) * (up + up_error)
        backward = (
            torch.cat([slope * up, act], dim=1),
            torch.cat([(slope + slope_error) * (up + up_error), act + act_error], dim=1),
        )
        sums = 2 * (hidden + len(w_gate_up) + len(token))  # a truncation costs two roundings
        d_act = g @ w_down
        d_pre = (d_act * share).repeat(1, 2)
        slack.out.index_add_(0, token, _excess(forward, _FORWARD + slots, sums) @ w_down.T * share)
        slack.d_x.index_add_(0, token, (d_pre * _excess(backward, _BACKWARD + slots, sums)) @ w_gate_up)
        slack.d_weights[token, slot] = (d_act * _excess(forward, _FORWARD + _GEMM, sums)).sum(dim=1)
        slack.d_gate_up[expert] = (d_pre * _excess(backward, _BACKWARD + len(token), sums)).T @ rows
        slack.d_down[expert] = (g * share).T @ _excess(forward, _FORWARD + len(token), sums)
    return slack


def _excess(factor: tuple[Tensor, Tensor], bf16: int, fp32: int) -> Tensor:
    true, largest = factor
    return largest * (1 + growth(bf16=min(bf16, 2**14), fp32=fp32)) - true


def weighted_sum_slack(products: Tensor, weights: Tensor) -> Tensor:
    """[T,H], before the last rounding, for exact `products` [T,K,H] of known expert outputs and `weights` [T,K]."""
    narrowed = (weights.bfloat16() != weights).any(dim=1, keepdim=True)
    addends = (products != 0).sum(dim=1)
    # A lone product of two BF16 numbers is rounded once, and that is the last rounding.
    roundings = narrowed + torch.where(addends > 1, addends, 0)
    error = (1 + growth(bf16=1)) ** roundings.double() * (1 + growth(fp32=products.shape[1] + 1)) - 1
    return products.abs().sum(dim=1) * error * (roundings > 0)
