"""silu(min(g, L)) clip(u, -L, L)"""

from epgate.oracles.activations.formula import Curve, Formula, clipped
from epgate.oracles.activations.swiglu import HALVING, silu, silu_slope
from epgate.oracles.interval import Interval


def swiglu_clamp(limit: float) -> Formula:
    def value(gate: Interval) -> Interval:
        return silu(gate.at_most(limit))

    def slope(gate: Interval) -> Interval:
        return silu_slope(gate.at_most(limit)).where_below(gate, limit)

    return Formula(Curve(value, slope, HALVING, (limit,), limit), clipped(limit))
