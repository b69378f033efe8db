"""Routers in FP64: which choices are valid, and where the weights and their gradient may lie for a given choice.

Each score is an interval, which holds whatever a sound FP32 program makes of it. A choice is valid if some scores
within those intervals lead to it, so a tie or a near tie may go either way.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from epgate.oracles.bounds import BF16, FP32, growth

_INFINITY = float("inf")
_FLUSHED = 2.0**-126  # a GPU may take any smaller FP32 number for zero
_FAST = 4  # FP32 roundings that one approximate exponential, logarithm, root or division costs
_STEPS = 3  # from a logit to its score: an exponential, a sum, and a division or logarithm
_NEAR_ONE = 2 * _FAST * FP32  # what a score loses if it is built from a number near 1: tanh, or 1 + exp
_EPSILON, _FLOOR = 1e-20, 1e-12  # what families add to a renormalising sum; ERNIE's softmax has the larger


class Recipe(Protocol):
    @property
    def scoring(self) -> str: ...
    @property
    def renormalise(self) -> bool: ...
    @property
    def scale(self) -> float: ...
    @property
    def groups(self) -> int: ...
    @property
    def top_groups(self) -> int: ...
    @property
    def group_score(self) -> str: ...


@dataclass(frozen=True)
class Precision:
    """What a sound router may lose, beyond FP32's roundings."""

    bf16: int = 0  # BF16 roundings in a score; with any, each later step may be rounded so too
    small_scores: bool = False  # a score must keep its relative accuracy, however small it is


@dataclass(frozen=True)
class Interval:
    exact: Tensor
    low: Tensor
    high: Tensor

    def at(self, ids: Tensor) -> "Interval":
        return Interval(self.exact.gather(1, ids), self.low.gather(1, ids), self.high.gather(1, ids))

    @property
    def reach(self) -> Tensor:
        return torch.maximum(self.high - self.exact, self.exact - self.low)


class Router:
    """For finite logits [T,E] and a bias [E]. Every `ids` is int64 [T,K], distinct and in range.

    `doubt` [T,E] is how far from these the subject's own logits may be.
    """

    def __init__(
        self, recipe: Recipe, logits: Tensor, bias: Tensor | None, precision: Precision, doubt: Tensor | None = None
    ) -> None:
        self.recipe, self.logits, self.precision = recipe, logits.double(), precision
        self._doubt = self.logits.new_zeros(()).expand_as(logits) if doubt is None else doubt
        self._narrow = precision.bf16 > 0
        self._bias = None if bias is None else bias.to(logits.device).double()
        self._function, self._on_logits = recipe.scoring.removeprefix("topk-"), recipe.scoring.startswith("topk-")

    def choice(self, top_k: int) -> Tensor:
        """One valid choice, best first."""
        keys, recipe = self.keys.exact, self.recipe
        if recipe.top_groups < recipe.groups:
            order = self._group_scores(keys).sort(dim=1, descending=True, stable=True).indices
            dropped = self._mask(order[:, recipe.top_groups :], recipe.groups)
            keys = self._grouped(keys).masked_fill(dropped[:, :, None], -_INFINITY).flatten(1)
        return keys.sort(dim=1, descending=True, stable=True).indices[:, :top_k]

    def allows(self, ids: Tensor) -> Tensor:
        """[T]: whether each token's choice is valid."""
        keys, chosen, wanted = self.keys, self._mask(ids), self.recipe.top_groups
        weakest = keys.high.gather(1, ids).amin(dim=1, keepdim=True)
        # A group may have been kept only if none of the experts that it was not asked for is surely better.
        harmless = self._grouped(keys.low.masked_fill(chosen, -_INFINITY)).amax(dim=2) <= weakest
        if wanted >= self.recipe.groups:
            return harmless.all(dim=1)
        low, high = self._group_bounds
        # Each group's highest score is tried as the line between the groups that are kept and the rest.
        line = high[:, :, None]
        must = self._grouped(chosen).any(dim=2)[:, None] | (low[:, None] > line)
        may = harmless[:, None] & (high[:, None] >= line)
        return ((may | ~must).all(dim=2) & (must.sum(dim=2) <= wanted) & (may.sum(dim=2) >= wanted)).any(dim=1)

    def is_certain(self, ids: Tensor) -> Tensor:
        """[T]: whether no other choice is valid."""
        keys, recipe = self.keys, self.recipe
        rivals, certain = ~self._mask(ids), self.allows(ids)
        if recipe.top_groups < recipe.groups:
            low, high = self._group_bounds
            best = low.topk(recipe.top_groups, dim=1)
            dropped = ~self._mask(best.indices, recipe.groups)
            certain &= high.masked_fill(~dropped, -_INFINITY).amax(dim=1) < best.values[:, -1]
            rivals = (self._grouped(rivals) & ~dropped[:, :, None]).flatten(1)
        return certain & (keys.high.masked_fill(~rivals, -_INFINITY).amax(dim=1) < keys.low.gather(1, ids).amin(dim=1))

    def contenders(self, top_k: int) -> Tensor:
        """[T,E]: a mask that holds every expert of every valid choice."""
        keys, recipe = self.keys, self.recipe
        low, high = self._grouped(keys.low), self._grouped(keys.high)
        if recipe.top_groups < recipe.groups:
            worst, best = self._group_bounds
            may = best >= worst.topk(recipe.top_groups, dim=1).values[:, -1:]
            must = worst > best.topk(recipe.top_groups + 1, dim=1).values[:, -1:]
            low, high = low.masked_fill(~must[:, :, None], -_INFINITY), high.masked_fill(~may[:, :, None], -_INFINITY)
        high = high.flatten(1)
        return (high >= low.flatten(1).topk(top_k, dim=1).values[:, -1:]) & (high > -_INFINITY)

    def weights(self, ids: Tensor) -> Interval:
        """[T,K], with the scale applied."""
        scores, steps = self._chosen_scores(ids), 1
        exact, low, high = scores.exact, scores.low, scores.high
        if self.recipe.renormalise:
            epsilon = _FLOOR if self._function == "softmax" else _EPSILON
            exact = self._log_scores(ids).softmax(dim=1)
            low, high = low / (low + _others(high) + epsilon), high / (high + _others(low))
            steps += 2
        error = growth(bf16=steps * self._narrow, fp32=_FAST * steps + ids.shape[1])
        scale = self.recipe.scale
        return Interval(exact * scale, (low * (1 - error) - _FLUSHED) * scale, high * (1 + error) * scale)

    def may_divide_by_zero(self, ids: Tensor) -> Tensor:
        """[T]: every chosen score may have underflowed, and not every family guards its sum against that."""
        return (self._chosen_scores(ids).low.sum(dim=1) <= 0) & self.recipe.renormalise

    def gradient(self, ids: Tensor, grad: Tensor, doubt: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """The logits' gradient [T,E] and its slack, for a gradient [T,K] of the weights that may be off by `doubt`.

        With w the weights, it is (grad w - share sum(grad w)) times the slope of the score's logarithm. An expert's
        share is its part of the sum that the weights were divided by, and zero if there is none.
        """
        weights, recipe = self.weights(ids), self.recipe
        softmax = self._function == "softmax"
        everywhere = softmax and not self._on_logits
        share = unsure = torch.zeros_like(self.logits)
        if recipe.renormalise or (softmax and self._on_logits):
            share, unsure = (self._spread(ids, part / recipe.scale) for part in (weights.exact, weights.reach))
        elif everywhere:
            share, unsure = self._scores.exact, self._scores.reach
        terms, sizes = grad * weights.exact, (grad.abs() + doubt) * weights.high
        slope, slope_error = self._log_slope(ids)
        exact = slope * (self._spread(ids, terms) - share * terms.sum(dim=1, keepdim=True))

        def total(parts: Tensor) -> Tensor:
            return self._spread(ids, parts) + (share + unsure) * parts.sum(dim=1, keepdim=True)

        # The backward pass has steps of its own, and may use a score before its rounding or after it.
        steps = 2 * _STEPS
        rest = growth(
            bf16=steps * self._narrow + self.precision.bf16, fp32=3 * _FAST * steps + 2 * self.logits.shape[1]
        )
        error = (1 + (weights.reach / weights.exact).amax(dim=1, keepdim=True)) * (1 + rest) - 1
        if softmax and recipe.renormalise:
            # The softmax's own sum drops out of the result, as the difference of two sums whose roundings do not.
            residue = (
                2 * (self._scores.high if everywhere else share + unsure) * ((1 + rest) * (1 + self._unit) ** 2 - 1)
            )
        else:
            residue = torch.zeros_like(share)
        slack = total(sizes * error + doubt * weights.high) + (unsure + residue) * sizes.sum(dim=1, keepdim=True)
        return exact, slack * (slope + slope_error) + total(sizes) * slope_error + _FLUSHED * (slack > 0)

    @cached_property
    def keys(self) -> Interval:
        """[T,E]: what the choice is made on."""
        if self._on_logits:  # two that differ by no more than a score's roundings are a near tie here too
            near = _FAST * _STEPS * FP32 * (1 + self.logits.abs()) + self._doubt
            keys = Interval(self.logits, self.logits - near, self.logits + near)
        else:
            keys = self._scores
        if self._bias is None:
            return keys
        low, high = keys.low + self._bias, keys.high + self._bias
        return Interval(keys.exact + self._bias, low - self._unit * low.abs(), high + self._unit * high.abs())

    @property
    def _unit(self) -> float:
        return BF16 if self.precision.bf16 else FP32

    @cached_property
    def _scores(self) -> Interval:
        return self._score(self.logits, self._doubt)

    def _chosen_scores(self, ids: Tensor) -> Interval:
        if self._function == "softmax" and not self._on_logits:
            return self._scores.at(ids)
        return self._score(self.logits.gather(1, ids), self._doubt.gather(1, ids))

    def _score(self, logits: Tensor, doubt: Tensor) -> Interval:
        roundings, lost = _FAST * _STEPS, _FLUSHED if self.precision.small_scores else _NEAR_ONE
        if self._function == "softmax":
            exact, roundings, lost = logits.softmax(dim=1), roundings + logits.shape[1], _FLUSHED
            # A kernel scales a logit and the row's largest by log2(e) before it subtracts them.
            top = logits.amax(dim=1, keepdim=True)
            moved = _FAST * FP32 * (logits.abs() + top.abs()) + doubt
            total = [(logits - top + sign * moved).logsumexp(dim=1, keepdim=True) for sign in (1, -1)]
            low, high = (logits - top - moved - total[0]).exp(), (logits - top + moved - total[1]).clamp(max=0).exp()
        else:
            function = torch.sigmoid if self._function == "sigmoid" else _softplus
            moved = _FAST * FP32 * logits.abs() + doubt
            exact, low, high = function(logits), function(logits - moved), function(logits + moved)
        error = growth(bf16=self.precision.bf16, fp32=roundings)
        low, high = (low * (1 - error) - lost).clamp(min=0), high * (1 + error) + lost
        if self._function != "sqrtsoftplus":
            return Interval(exact, low, high)
        error = growth(bf16=self._narrow, fp32=_FAST)
        return Interval(exact.sqrt(), low.sqrt() * (1 - error), high.sqrt() * (1 + error))

    def _log_scores(self, ids: Tensor) -> Tensor:
        """Up to a constant for each token. They do not underflow where the scores do."""
        logits = self.logits.gather(1, ids)
        if self._function == "sqrtsoftplus":
            return torch.where(_softplus(logits) > 0, _softplus(logits).log(), logits) / 2
        return logits if self._function == "softmax" else -_softplus(-logits)

    def _log_slope(self, ids: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """[T,E], and its error at the chosen experts."""
        if self._function == "softmax":
            return 1.0, 0.0
        scores = self._chosen_scores(ids)
        if self._function == "sigmoid":  # 1 - s is only as accurate as s is
            return torch.sigmoid(-self.logits), self._spread(ids, scores.reach)
        slope = (torch.sigmoid(self.logits) / _softplus(self.logits)).nan_to_num(1.0) / 2
        # It divides by the score twice. The third power covers what a quotient's error has over a product's.
        error = (1 + scores.reach / scores.exact) ** 3 * self._doubt.gather(1, ids).exp() - 1
        return slope, slope * self._spread(ids, error)

    @cached_property
    def _group_bounds(self) -> tuple[Tensor, Tensor]:
        low, high = self._group_scores(self.keys.low), self._group_scores(self.keys.high)
        unit = self._unit * (self.recipe.group_score == "top2")
        return low - unit * low.abs(), high + unit * high.abs()

    def _group_scores(self, keys: Tensor) -> Tensor:
        grouped = self._grouped(keys)
        best = min(2 if self.recipe.group_score == "top2" else 1, grouped.shape[2])
        return grouped.topk(best, dim=2).values.sum(dim=2)

    def _grouped(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), self.recipe.groups, values.shape[1] // self.recipe.groups)

    def _mask(self, ids: Tensor, width: int | None = None) -> Tensor:
        return ids.new_zeros(len(ids), width or self.logits.shape[1], dtype=torch.bool).scatter_(1, ids, True)

    def _spread(self, ids: Tensor, values: Tensor) -> Tensor:
        return torch.zeros_like(self.logits).scatter_(1, ids, values)


def _softplus(values: Tensor) -> Tensor:
    return torch.logaddexp(values, torch.zeros_like(values))


def _others(values: Tensor) -> Tensor:
    """For each element the sum of the rest of its row, without a subtraction that would lose the small ones."""
    return values @ values.new_ones(values.shape[1], values.shape[1]).fill_diagonal_(0.0)
