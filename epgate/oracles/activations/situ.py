"""b tanh(g / b) sigmoid(g) c tanh(u / c), where b is `beta` and c is `linear_beta`. Without c, u is left alone."""

from epgate.oracles.activations.formula import IDENTITY, Curve, Formula, Monomial
from epgate.oracles.interval import SATURATED, Interval


def _soft_clip(beta: float) -> Curve:
    def tanh(t: Interval) -> Interval:
        return (t * (1 / beta)).tanh()

    def slope(t: Interval) -> Interval:
        # Autograd multiplies the gradient by beta, and later divides it again.
        return (1 - tanh(t) * tanh(t)).rounded(3)

    return Curve(lambda t: tanh(t) * beta, slope, Monomial(0, beta, least=2 * SATURATED * max(beta, 1)), bend=beta)


def situ(beta: float, linear_beta: float | None = None) -> Formula:
    soft = _soft_clip(beta)

    def slope(gate: Interval) -> Interval:
        sigmoid = gate.sigmoid()
        return (soft.slope(gate) * sigmoid).rounded() + (soft.value(gate) * sigmoid * (1 - sigmoid)).rounded()

    gate = Curve(lambda gate: soft.value(gate) * gate.sigmoid(), slope, soft.exact, bend=beta)
    return Formula(gate, IDENTITY if linear_beta is None else _soft_clip(linear_beta))
