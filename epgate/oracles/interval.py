"""FP64 values that carry the most that a computed one may differ from them, when every step is rounded to BF16."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.oracles.bounds import BF16, FP32, growth

SATURATED = 64.0  # from here on sigmoid is 1 even in FP64, so SiLU is the identity and its slope is 1
FAST_SIGMOID = 2.0**-11  # kernels build sigmoid on the hardware's tanh, whose error is at most this
_TANH_BY_SIGMOID = 16 * FP32  # as 2 sigmoid(2t) - 1 in FP32, with an exponential and a reciprocal two steps off


@dataclass(frozen=True)
class Interval:
    """With an `error` of None only the value is worked out, which is several times cheaper."""

    value: Tensor
    error: Tensor | None = None

    @property
    def slack(self) -> Tensor:
        if self.error is None:
            raise ValueError("No error was worked out for these values.")
        return self.error

    @property
    def largest(self) -> Tensor:
        return self.value.abs() + self.slack

    def constant(self, number: float) -> "Interval":
        """A number beside these values. A kernel may hold it in BF16."""
        value = self.value.new_tensor(number)
        return Interval(value, None if self.error is None else (value - value.bfloat16()).abs())

    def rounded(self, times: int = 1, besides: Tensor | float = 0.0) -> "Interval":
        """After so many roundings, and an absolute error `besides`."""
        if self.error is None:
            return self
        return Interval(self.value, self.error + growth(bf16=times) * self.largest + besides)

    def rising(self, function: Callable[[Tensor], Tensor]) -> "Interval":
        """A function that never falls, worked out exactly."""
        value = function(self.value)
        if self.error is None:
            return Interval(value)
        above, below = function(self.value + self.error) - value, value - function(self.value - self.error)
        return Interval(value, torch.maximum(above, below))

    def __neg__(self) -> "Interval":
        return Interval(-self.value, self.error)

    def __add__(self, other: "Interval | float") -> "Interval":
        other = other if isinstance(other, Interval) else self.constant(other)
        error = None if self.error is None or other.error is None else self.error + other.error
        return Interval(self.value + other.value, error).rounded()

    def __rsub__(self, other: float) -> "Interval":
        return -self + other

    def __mul__(self, other: "Interval | float") -> "Interval":
        other = other if isinstance(other, Interval) else self.constant(other)
        if self.error is None or other.error is None:
            return Interval(self.value * other.value)
        return Interval(self.value * other.value, self.error * other.largest + self.value.abs() * other.error).rounded()

    def at_most(self, limit: float) -> "Interval":
        clamped = self.rising(lambda t: t.clamp(max=limit))
        if self.error is None or (blur := self.constant(limit).error) is None:
            return clamped
        return clamped.rounded(0, blur * (self.value + self.error >= limit - blur))

    def clipped(self, limit: float) -> "Interval":
        return -(-self.at_most(limit)).at_most(limit)

    def where_below(self, argument: "Interval", limit: float) -> "Interval":
        """Zero where the argument is past the limit. On the limit, or within its error of it, either will do."""
        value = self.value.masked_fill(argument.value > limit, 0.0)
        if self.error is None or argument.error is None or (blur := self.constant(limit).error) is None:
            return Interval(value)
        unsure = (argument.value - limit).abs() <= argument.error + blur
        return Interval(value, torch.where(unsure, self.largest, self.error * (argument.value <= limit)))

    def sigmoid(self, by_tanh: bool = False) -> "Interval":
        """Exponential, sum and reciprocal. `by_tanh` also allows (1 + tanh) / 2 with that tanh rounded."""
        exact = self.rising(torch.sigmoid)
        return self._flat_far_out(exact, exact.rounded(3, FAST_SIGMOID + by_tanh * BF16 / 4))

    def tanh(self) -> "Interval":
        exact = self.rising(torch.tanh)
        # The second rounding covers the hardware's tanh, whose error is relative.
        return self._flat_far_out(exact, exact.rounded(2, _TANH_BY_SIGMOID))

    def _flat_far_out(self, exact: "Interval", computed: "Interval") -> "Interval":
        """Far from zero every way of working out a sigmoid or a tanh has reached its limit."""
        if self.error is None or computed.error is None:
            return exact
        least = self.value.abs() - self.error
        return Interval(exact.value, torch.where(least >= SATURATED, 2 * torch.exp(-least), computed.error))
