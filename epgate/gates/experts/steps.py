"""The powers of two that put a batch of whole numbers where its activation is exact, and the units of its results.

SiLU and GELU are the identity far above zero. Under a clamp that is out of reach, but close to zero they halve their
argument. Squared ReLU is a polynomial. SiTU is exact only at zero and on its plateaus.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from epgate.gates.experts.form import formula, odd_part, power_above, power_below
from epgate.oracles.activations.formula import Monomial
from epgate.oracles.experts import BY_EXPERT, DIFFERENTIABLE, OUT, SATURATED, WHOLE, through_slopes
from epgate.subjects.protocols import Geometry

_UNSEEN = 2.0**-64  # added to 1, it leaves 1 even in FP64


@dataclass(frozen=True)
class Steps:
    """Each input is a whole multiple of its step, a power of two. `x * gate` must saturate SiLU."""

    x: float = 1.0
    gate: float = SATURATED
    up: float = 0.5
    down: float = 2.0**-6
    weights: float = 0.25
    grad: float = 0.5

    def fitted(self, geometry: Geometry, reach: int) -> Self:
        """For this form, where no gate or up value is more than `reach` steps."""
        curves, source = formula(geometry), self.source(geometry)

        def step(wanted: float, exact: Monomial) -> float:
            if exact.shift and reach > WHOLE:  # such a value plus 1 may cancel after it was rounded
                return _UNSEEN / power_above(reach) / source
            if exact.most < math.inf:
                return power_below(min(exact.most / (reach + 1), exact.shift or math.inf)) / source
            return max(wanted * self.x, power_above(exact.least) if exact.least else 0.0) / source

        gate = curves.gate.exact
        return replace(
            self,
            gate=step(self.gate, gate),
            up=step(self.up, curves.up.exact) if curves.up else self.up,
            # So that the results are of a usual size.
            down=self.down / power_below(gate.most) if gate.most < math.inf else self.down,
        )

    def source(self, geometry: Geometry) -> float:
        """The step of what the first projection reads."""
        return self.x * self.weights if geometry.weight_on_input else self.x

    def units(self, geometry: Geometry, columns: int, channels: int) -> dict[str, float]:
        """For twins that make each sum over columns, and over channels, these many times as large."""
        curves, source = formula(geometry), self.source(geometry)
        gate, gate_slope = _units(curves.gate.exact, source * self.gate * columns)
        up, up_slope = _units(curves.up.exact, source * self.up * columns) if curves.up else (1.0, math.inf)
        after = 1.0 if geometry.weight_on_input else self.weights
        d_act, output = self.grad * self.down * columns, gate * up * self.down * channels
        d_gate, d_up = d_act * after * gate_slope * up, d_act * after * gate * up_slope
        d_source = min(d_gate * self.gate, d_up * self.up) * channels
        return {
            OUT: output * after,
            "expert output": output,
            "x": d_source * self.weights / after,
            "weights": d_source * self.x if geometry.weight_on_input else d_act * gate * up * channels,
            "gate": d_gate * source,
            "up": d_up * source,
            "w_down": self.grad * after * gate * up,
            "b_gate": d_gate,
            "b_up": d_up,
            "b_down": self.grad * after,
        }

    def inexact(self, geometry: Geometry) -> frozenset[str]:
        """The results in whose terms a sound program may round, however small the whole numbers are."""
        curves = formula(geometry)
        exact = [curve.exact for curve in (curves.gate, curves.up) if curve]
        narrow = any(one.shift for one in exact) and _UNSEEN < self.source(geometry) * self.up < 2.0**-7
        if narrow or odd_part(math.prod(one.factor for one in exact)) >= WHOLE:
            return frozenset((OUT, *DIFFERENTIABLE, *BY_EXPERT))
        # The slope of b tanh(t / b) may be worked out by multiplying by b and dividing again.
        return frozenset(through_slopes(geometry.weight_on_input) if any(not one.power for one in exact) else ())


def _units(exact: Monomial, argument: float) -> tuple[float, float]:
    """Those of a curve's value and of its slope, for an argument that is a whole multiple of `argument`."""
    factor = exact.factor / odd_part(exact.factor)
    value = factor * argument**exact.power
    if exact.shift:
        value = exact.shift if value <= _UNSEEN else min(value, exact.shift)
    return value, exact.power * factor * argument ** (exact.power - 1) or 0.5
