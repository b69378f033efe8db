"""max(u, 0)^2, with no gate"""

import torch

from epgate.oracles.activations.formula import Curve, Formula, Monomial
from epgate.oracles.interval import Interval


def _value(up: Interval) -> Interval:
    positive = up.rising(torch.relu)
    return positive * positive


def _slope(up: Interval) -> Interval:
    return up.rising(lambda t: 2 * torch.relu(t)).rounded()


def relu2() -> Formula:
    return Formula(Curve(_value, _slope, Monomial(power=2)), None)
