"""One expert on real tensors in FP64, with the bound of `scatter`. It allows the roundings that `experts` does."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from epgate.oracles.activations.formula import Curve, Formula
from epgate.oracles.bounds import BF16
from epgate.oracles.experts import OUT
from epgate.oracles.formats.layout import Format
from epgate.oracles.interval import Interval
from epgate.oracles.quantised import E4M3_STEP, LEAST_AMAX
from epgate.oracles.scatter import REACH, Term, Total, product, row_sums

_LEAST_STEP = 2.0**-16  # between E4M3's subnormal numbers, as a share of the largest value that has the same scale


class Expert:
    """Weights [2I,H] and [H,I], and biases [2I] and [H] or none. `format` is the one that they were decoded from."""

    def __init__(
        self,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        formula: Formula,
        on_input: bool,
        format: Format | None = None,
    ) -> None:
        self.format = format
        self.gate_up, self.down = (weight.double() for weight in weights)
        self.biases, self.formula, self.on_input = [bias.double() for bias in biases], formula, on_input

    @cached_property
    def squares(self) -> tuple[Tensor, Tensor]:
        return self.gate_up**2, self.down**2

    def operand(self, values: Term) -> Term:
        """A GEMM's input, with what a quantised format adds to the error of each term."""
        if self.format is None:
            return values
        values = values.rounded(2)  # a weight's scale may be narrowed, and so may its product with the code
        if self.format.activation_group is None:
            return values
        sizes = values.value.abs()
        least_step = sizes.amax(dim=1, keepdim=True).clamp(min=LEAST_AMAX) * _LEAST_STEP
        return values.blurred(torch.maximum(sizes * E4M3_STEP / 2, least_step)).rounded()

    def output(self, x: Tensor, share: Tensor) -> Tensor:
        """The value alone, for rows [n,H] and their routing weights [n,1]."""
        gate, up = self.formula.gate, self.formula.up
        first = (x * share if self.on_input else x) @ self.gate_up.T
        halves = (first + self.biases[0] if self.biases else first).chunk(2 if up else 1, dim=1)
        activation = gate.value(Interval(halves[0])).value * (up.value(Interval(halves[1])).value if up else 1.0)
        out = activation @ self.down.T + (self.biases[1] if self.biases else 0.0)
        return out if self.on_input else out * share


class Routed:
    """An expert's rows `x` [n,H], with their routing weights [n,1] and their output's gradient [n,H]."""

    def __init__(self, expert: Expert, x: Tensor, share: Interval, grad: Tensor) -> None:
        self._expert, self._x, self._grad = expert, x.double(), grad.double()
        self._share = share.rounded()  # it may be narrowed

    def by_row(self, name: str) -> Total:
        """The output [n,H], or the gradient of x [n,H] or of the routing weights [n,1]."""
        expert = self._expert
        if name == OUT:
            return self._unweighted if expert.on_input else self._unweighted.times(self._share)
        if name == "x":
            return self._d_input.times(self._share)
        # The sum runs over channels, or over columns. The second adds only its own roundings to the first's errors.
        if expert.on_input:
            total, columns = row_sums(self._d_first * self._projected.as_term), self._d_input.value * self._x
        else:
            total, columns = row_sums(self._d_activation * self._activation), self._unweighted.value * self._grad
            if expert.biases:
                total += product(Term.exactly(self._grad), expert.biases[1][:, None])
        return replace(total, scatter=total.scatter + row_sums(Term.exactly(columns).rounded(2)).scatter).rounded()

    def by_expert(self, name: str, rows: int) -> Total:
        """These rows' part of the gradient of a weight or a bias, of an expert that has so many `rows` in all."""
        on_input, ones = self._expert.on_input, torch.ones_like(self._x[:, :1])
        share = Term.exactly(ones) if on_input and name != "w_gate_up" else Term(self._share.value, self._share.slack)
        if name == "w_down":
            total = product((self._activation * share).rounded().T, self._grad, running=rows)
            return Total(*(part.T for part in total.parts))
        terms = (Term.exactly(self._grad) if name == "b_down" else self._d_first) * share
        total = product(terms.T, self._x if name == "w_gate_up" else ones, running=rows)
        return total if name == "w_gate_up" else Total(*(part[:, 0] for part in total.parts))

    @cached_property
    def _projected(self) -> Total:
        expert = self._expert
        return product(
            expert.operand(Term.exactly(self._x).rounded(expert.on_input)), expert.gate_up.T, expert.squares[0].T
        )

    @cached_property
    def _halves(self) -> list[Term]:
        expert = self._expert
        first = self._projected.times(self._share) if expert.on_input else self._projected
        term, count = (first.shifted(expert.biases[0]) if expert.biases else first).as_term, 1 + bool(expert.formula.up)
        return [Term(*pair) for pair in zip(term.value.chunk(count, 1), term.spread.chunk(count, 1), strict=True)]

    @cached_property
    def _values(self) -> list[Term]:
        curves = filter(None, (self._expert.formula.gate, self._expert.formula.up))
        return [_through(curve, half) for curve, half in zip(curves, self._halves, strict=True)]

    @cached_property
    def _activation(self) -> Term:
        return self._values[0] * self._values[1] if self._expert.formula.up else self._values[0]

    @cached_property
    def _unweighted(self) -> Total:
        expert = self._expert
        # A routing weight may be multiplied into the activation, which rounds each element by itself.
        total = product(
            expert.operand(self._activation.rounded(not expert.on_input)), expert.down.T, expert.squares[1].T
        )
        return total.shifted(expert.biases[1]) if expert.biases else total

    @cached_property
    def _d_activation(self) -> Term:
        """Without the routing weight, like all the gradients below."""
        expert = self._expert
        return product(Term.exactly(self._grad).rounded(not expert.on_input), expert.down, expert.squares[1]).as_term

    @cached_property
    def _d_first(self) -> Term:
        gate, up = self._expert.formula.gate, self._expert.formula.up
        slopes = [_through(gate, self._halves[0], slope=True)]
        if up:
            slopes = [slopes[0] * self._values[1], self._values[0] * _through(up, self._halves[1], slope=True)]
        parts = [(self._d_activation * slope).rounded() for slope in slopes]
        return Term(torch.cat([part.value for part in parts], 1), torch.cat([part.spread for part in parts], 1))

    @cached_property
    def _d_input(self) -> Total:
        total = product(self._d_first, self._expert.gate_up, self._expert.squares[0])
        # Gate and up may each be summed and rounded by themselves, and then added.
        apart = self._d_first.value[:, : self._halves[0].value.shape[1]]
        gate = apart @ self._expert.gate_up[: apart.shape[1]]
        return replace(total, firm=total.firm + BF16 * (gate.abs() + (total.value - gate).abs()))


def _through(curve: Curve, argument: Term, slope: bool = False) -> Term:
    """A curve's value or slope, with its own roundings and what it makes of its argument's."""
    function, at, reach = curve.slope if slope else curve.value, argument.value, REACH * argument.spread
    own = function(Interval(at, torch.zeros_like(at)))
    moved = (
        torch.maximum(*((function(Interval(at + sign * reach)).value - own.value).abs() for sign in (1, -1))) / REACH
    )
    if slope and curve.kinks:
        # A jump is all or nothing, and so counts in full wherever the argument may reach it.
        far = function(Interval(at, reach)).slack
        near = (at if len(curve.kinks) == 1 else at.abs()) + reach > max(curve.kinks) / 2
        moved = far.where(near & (far >= own.value.abs()), moved)
    return Term(own.value, own.slack).blurred(moved)
