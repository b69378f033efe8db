"""A bound for long sums of real values, where the worst case would let any result pass.

The worst case has every rounding push the same way, and so grows with the sum of the terms' magnitudes: at a model's
sizes, to several times the result. Here the errors of different terms are independent, and each is evenly spread
within its own bound. Their sum then grows with the root of the sum of their squares.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epgate.oracles.bounds import BF16, FP32, growth
from epgate.oracles.interval import Interval

CHANCE = 1e-12  # that a sound element lies outside
# An even spread within b has tails no heavier than a normal one of variance b^2 / 3.
REACH = math.sqrt(2 / 3 * math.log(2 / CHANCE))
_FLUSHED = 2.0**-110  # what a sum of 65,536 terms loses if every FP32 subnormal is taken for zero


@dataclass(frozen=True)
class Term:
    """Factors of a sum's terms in FP64, each with the root of the sum of its errors' squared bounds."""

    value: Tensor
    spread: Tensor

    @classmethod
    def exactly(cls, value: Tensor) -> "Term":
        return cls(value, torch.zeros_like(value))

    @property
    def T(self) -> "Term":
        return Term(self.value.T, self.spread.T)

    def blurred(self, bound: Tensor) -> "Term":
        return Term(self.value, torch.hypot(self.spread, bound))

    def rounded(self, times: int = 1) -> "Term":
        return self.blurred(math.sqrt(times) * BF16 * self.value) if times else self

    def __mul__(self, other: "Term") -> "Term":
        spread = torch.hypot(self.spread * (other.value.abs() + other.spread), self.value * other.spread)
        return Term(self.value * other.value, spread).rounded()


@dataclass(frozen=True)
class Total:
    """A sum in FP64, and three parts of its error."""

    value: Tensor
    scatter: Tensor  # the sum of the squared bounds of the terms' errors
    drift: Tensor  # what those errors come to if they all shrink their terms, as they do on equal values
    firm: Tensor  # errors of the sum as a whole, at their worst

    @classmethod
    def within(cls, value: Tensor, slack: Tensor) -> "Total":
        return cls(value, torch.zeros_like(value), torch.zeros_like(value), slack)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return self.value, self.scatter, self.drift, self.firm

    @property
    def slack(self) -> Tensor:
        return torch.maximum(REACH * self.scatter.sqrt(), self.drift) + self.firm + _FLUSHED * (self.scatter > 0)

    @property
    def as_term(self) -> Term:
        """As a factor of the terms of a later sum, which applies the reach."""
        return Term(self.value, torch.maximum(self.scatter.sqrt(), self.drift)).blurred(self.firm)

    def __add__(self, other: "Total") -> "Total":
        return Total(*(mine + theirs for mine, theirs in zip(self.parts, other.parts, strict=True)))

    def rounded(self, times: int = 1) -> "Total":
        return replace(self, firm=self.firm + growth(bf16=times) * (self.value.abs() + self.firm))

    def shifted(self, bias: Tensor) -> "Total":
        """The bias may be added before the sum's rounding, or after it."""
        return replace(self, value=self.value + bias, firm=self.firm + BF16 * bias.abs()).rounded()

    def times(self, factor: Interval) -> "Total":
        most = factor.largest
        firm = self.firm * most + self.value.abs() * factor.slack
        return Total(self.value * factor.value, self.scatter * most**2, self.drift * most, firm).rounded()


def product(left: Term, right: Tensor, squares: Tensor | None = None, running: int = 0) -> Total:
    """[n,L] times [L,m], summed in FP32 or better. Each product and the result may be rounded to BF16.

    `squares` are those of `right`. With `running`, it is part of a sum of so many terms that may be kept in BF16.
    """
    own = (1 + running) * BF16**2 + (2 * FP32 * len(right)) ** 2  # a truncation costs two roundings
    value = left.value @ right
    scatter = (left.spread**2 + own * left.value**2) @ (right**2 if squares is None else squares)
    drift = ((left.spread * left.value.sign()) @ right).abs()
    return Total(value, scatter + running * (BF16 * value) ** 2, drift, BF16 * value.abs())


def row_sums(terms: Term) -> Total:
    return product(terms, terms.value.new_ones(terms.value.shape[1], 1))


class Addends:
    """Sums of a few totals each, such as a token's slots, which may be added in BF16 in any order."""

    def __init__(self, count: int, width: int, device: torch.device) -> None:
        self._parts = torch.zeros(5, count, width, dtype=torch.float64, device=device)
        self._addends = torch.zeros(count, 1, dtype=torch.float64, device=device)

    def add(self, at: Tensor, total: Total) -> None:
        for sums, part in zip(self._parts, (*total.parts, total.value.abs()), strict=True):
            sums.index_add_(0, at, part)
        self._addends.index_add_(0, at, torch.ones_like(total.value[:, :1]))

    def total(self) -> Total:
        value, scatter, drift, firm, size = self._parts
        # No partial sum passes the sum of the addends of one sign.
        largest = (size + value.abs()) / 2 + firm
        return Total(value, scatter, drift, firm + largest * ((1 + BF16) ** (self._addends - 1).clamp(min=0) - 1))
