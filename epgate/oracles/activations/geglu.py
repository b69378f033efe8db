"""gelu(g) u, with the tanh form of GELU: g sigmoid(z), where z = 2 sqrt(2 / pi) (g + 0.044715 g^3)"""

import math

import torch
from torch import Tensor

from epgate.oracles.activations.formula import IDENTITY, Curve, Formula, Lookalike, Monomial
from epgate.oracles.interval import SATURATED, Interval

_SCALE, _CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _share(gate: Interval) -> Interval:
    return ((gate + gate * gate * gate * _CUBIC) * _SCALE).sigmoid(by_tanh=True)


def _slope(gate: Interval) -> Interval:
    share, steepness = _share(gate), (gate * gate * (3 * _CUBIC) + 1) * _SCALE
    # Autograd multiplies each term by the gradient before it adds them.
    return share.rounded(2) + (gate * share * (1 - share) * steepness).rounded(2)


def _erf_slope(gate: Tensor) -> Tensor:
    slope: Tensor = torch.special.ndtr(gate) + gate * torch.exp(-(gate**2) / 2) / math.sqrt(2 * math.pi)
    return slope


_ERF = Lookalike("the erf form of GELU", lambda gate: gate * torch.special.ndtr(gate), _erf_slope, (-4.0, -3.125))


def geglu() -> Formula:
    return Formula(Curve(lambda gate: gate * _share(gate), _slope, Monomial(least=SATURATED)), IDENTITY, _ERF)
