"""What the form of a geometry means for its tensors and for the oracle."""

import math
from dataclasses import dataclass
from functools import cache

from epgate.gates.core.check import NotMeasured
from epgate.oracles.activations import formula_of
from epgate.oracles.activations.formula import Formula, Monomial
from epgate.subjects.protocols import Activation, Geometry


def formula(geometry: Geometry) -> Formula:
    return _formula(geometry.activation)


@cache
def _formula(activation: Activation) -> Formula:
    return formula_of(**vars(activation))


def halves(geometry: Geometry) -> int:
    """How many times I the first projection's rows are."""
    return 2 if geometry.activation.gated else 1


def shapes(geometry: Geometry) -> dict[str, tuple[int, ...]]:
    """One expert's weights, and its biases if it has any."""
    first, hidden = halves(geometry) * geometry.intermediate, geometry.hidden
    biases = {"b_gate_up": (first,), "b_down": (hidden,)} if geometry.bias else {}
    return {"w_gate_up": (first, hidden), "w_down": (hidden, geometry.intermediate), **biases}


def is_plain(geometry: Geometry) -> bool:
    return geometry.activation == Activation() and not geometry.bias and not geometry.weight_on_input


def power_below(number: float) -> float:
    """The largest power of two that is no more than this."""
    return math.ldexp(0.5, math.frexp(number)[1])


def power_above(number: float) -> float:
    return 1 / power_below(1 / number)


def odd_part(number: float) -> int:
    """What is left of a number without its power of two. BF16 holds it if that is below 256."""
    whole = number.as_integer_ratio()[0]
    return whole // (whole & -whole)


@dataclass(frozen=True)
class ExactPoint:
    """A gate and an up value, each a power of two, at which every sound program gives the same activation."""

    gate: float
    up: float
    activation: float  # 1 if the formula allows; otherwise a power of two if it allows


def exact_point(geometry: Geometry) -> ExactPoint:
    curves = formula(geometry)
    gate = _within(curves.gate.exact, 1.0)
    value = at(curves.gate.exact, gate)
    if curves.up is None:
        return ExactPoint(gate, 0.0, value)
    exact = curves.up.exact
    up = float(exact.most > 1) if exact.shift else _within(exact, 1 / power_below(value))
    if odd_part(value := value * at(exact, up)) > 255:
        raise NotMeasured(f"with these constants, {geometry.activation.name} has no value that BF16 holds exactly")
    return ExactPoint(gate, up, value)


def at(exact: Monomial, argument: float) -> float:
    return exact.factor * argument**exact.power + exact.shift


def _within(exact: Monomial, wanted: float) -> float:
    if exact.most < math.inf:
        return power_below(exact.most / 2)
    return max(wanted, power_above(exact.least)) if exact.least else wanted
