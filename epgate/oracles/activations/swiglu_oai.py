"""c sigmoid(alpha c) (clip(u, -L, L) + 1), where c = min(g, L)"""

from dataclasses import replace

from epgate.oracles.activations.formula import Curve, Formula, clipped
from epgate.oracles.activations.swiglu import HALVING
from epgate.oracles.interval import Interval


def swiglu_oai(limit: float, alpha: float) -> Formula:
    def value(gate: Interval) -> Interval:
        clamped = gate.at_most(limit)
        return clamped * (clamped * alpha).sigmoid()

    def slope(gate: Interval) -> Interval:
        scaled = gate.at_most(limit) * alpha
        sigmoid = scaled.sigmoid()
        # Autograd multiplies each term by the gradient before it adds them.
        return (sigmoid.rounded() + (scaled * sigmoid * (1 - sigmoid)).rounded()).where_below(gate, limit)

    halving = replace(HALVING, most=HALVING.most / max(alpha, 1))
    return Formula(Curve(value, slope, halving, (limit,), limit), clipped(limit, shift=1.0))
