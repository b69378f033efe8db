"""silu(g) u"""

import torch
from torch import Tensor

from epgate.oracles.activations.formula import IDENTITY, Curve, Formula, Monomial
from epgate.oracles.bounds import growth
from epgate.oracles.interval import FAST_SIGMOID, SATURATED, Interval

_STEEPEST, _MOST_CURVED = 1.1, 0.5  # the largest first and second derivatives of SiLU
# This close to zero sigmoid is 1/2 even in FP64, so SiLU halves its argument. No clamp is in the way there.
HALVING = Monomial(factor=0.5, most=2.0**-56)


def silu(gate: Interval) -> Interval:
    value = gate.value * torch.sigmoid(gate.value)
    if gate.error is None:
        return Interval(value)
    moved = _STEEPEST * gate.error
    # Exponential, sum, reciprocal, product.
    return Interval(value, moved + growth(bf16=4) * (value.abs() + moved) + FAST_SIGMOID * gate.largest)


def silu_slope(gate: Interval) -> Interval:
    """s + g s (1 - s), whose subtraction magnifies the error of the sigmoid s."""
    sigmoid = torch.sigmoid(gate.value)
    value = sigmoid * (1 + gate.value * (1 - sigmoid))
    return Interval(value, None if gate.error is None else _slope_error(gate.value, gate.error))


def _slope_error(gate: Tensor, spread: Tensor) -> Tensor:
    largest, reach = torch.sigmoid(gate + spread), gate.abs() + spread
    from_sigmoid = (growth(bf16=3) * largest + FAST_SIGMOID) * (1 + reach)
    from_rest = growth(bf16=6) * largest * (1 + reach * torch.sigmoid(spread - gate))
    return _MOST_CURVED * spread + from_sigmoid + from_rest


def swiglu() -> Formula:
    return Formula(Curve(silu, silu_slope, Monomial(least=SATURATED)), IDENTITY)
