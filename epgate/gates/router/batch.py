"""Logits and biases that are built to expose a router."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.check import NAN
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.rows import INFINITY, Rows
from epgate.oracles.router import Precision
from epgate.subjects.protocols import Geometry


@dataclass(frozen=True, kw_only=True)
class RouterBatch(Batch):
    """`x` gives the logits [n,E], and `grad` the weights' gradient [n,K]. Of the routes only their number counts."""

    geometry: Geometry
    bias: Tensor | None  # FP32 [E]
    precision: Precision = field(default_factory=Precision)

    def filled(self, chosen: Tensor, value: float, width: int) -> Self:
        return super().filled(chosen, value, self.geometry.experts)

    def with_constant_gradient(self, width: int) -> Self:
        return super().with_constant_gradient(self.geometry.top_k)

    def variants(self) -> Iterator[Self]:
        later = np.roll(np.arange(len(self.weights)), 1)
        batch = replace(self, x=rows.renumbered(self.x, later))
        yield batch
        batch = replace(batch, bias=None if self.bias is None else self.bias.roll(1))
        yield batch
        yield replace(batch, x=_changed(batch.x, lambda logits, tokens: logits.flip(1)))


def typical_score(geometry: Geometry) -> float:
    """A power of two near the score of a chosen expert, which a bias must be near if both are to count."""
    return min(1.0, 2.0 ** (3 - geometry.experts.bit_length())) if geometry.router.scoring == "softmax" else 1.0


def _changed(inner: Rows, change: Callable[[Tensor, Tensor], Tensor]) -> Rows:
    return lambda tokens, slots: change(inner(tokens, slots).float(), tokens)


def _by_token(tokens: Tensor, *values: float) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=tokens.device)[tokens % len(values), None]


def _in_turn(*sources: Rows) -> Rows:
    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        every = torch.stack([one(tokens, slots).float() for one in sources])
        return every[tokens % len(sources), torch.arange(len(tokens), device=tokens.device)]

    return source


class _Maker:
    """Each method gives logits and a bias. Only single FP32 sums and products are used, which all devices agree on."""

    def __init__(self, spec: InputSpec) -> None:
        self.geometry, self.seed, self.experts = spec.geometry, 8 * spec.seed, spec.geometry.experts
        self.rng, self.size = np.random.default_rng([spec.seed, 21]), typical_score(spec.geometry)
        self.coarse = rows.normal(self.seed, self.experts)
        self.levels = rows.picked(self.seed + 1, self.experts, torch.tensor([-1.0, -1.0, -0.0, 0.0, 0.0, 0.5, 1.5]))
        self.bias = self.rng.standard_normal(self.experts) * self.size / 8

    def fine(self, tokens: Tensor, slots: Tensor) -> Tensor:
        """Normal values that use all of FP32's bits."""
        low = rows.hashed(self.seed + 2, self.experts, tokens, slots).bitwise_and_(0xFFFF)
        return self.coarse(tokens, slots).float() + low * 2.0**-23

    def ordinary(self) -> tuple[Rows, np.ndarray]:
        return self.fine, self.bias

    def exact(self) -> tuple[Rows, np.ndarray]:
        """What a BF16 product gives, so that another dtype holds the same values."""
        return _in_turn(self.coarse, self.coarse, self.levels), self.bias

    def sensitive(self) -> tuple[Rows, np.ndarray]:
        return _in_turn(self.fine, self.levels, self.fine), self._stepped_bias()

    def ties(self) -> tuple[Rows, np.ndarray]:
        flat = _changed(self.coarse, lambda logits, tokens: logits[:, :1].expand_as(logits))
        return _in_turn(self.levels, flat, self.levels, rows.constant(0.0, self.experts)), self._stepped_bias()

    def ties_without_bias(self) -> tuple[Rows, np.ndarray]:
        return self.ties()[0], 0 * self.bias

    def close_logits(self) -> tuple[Rows, np.ndarray]:
        """They part only in the bits that a narrower type, or an id packed into the key, would lose."""

        def close(logits: Tensor, tokens: Tensor) -> Tensor:
            return logits * _by_token(tokens, 2.0**-8, 2.0**-11, 2.0**-14) + _by_token(tokens, 1.0, -0.5, 0.25, 2.0)

        return _changed(self.fine, close), 0 * self.bias

    def close_biases(self) -> tuple[Rows, np.ndarray]:
        """As in trained checkpoints: near 7, where BF16's steps are 1/32 and FP16's 1/256."""
        flatter = _changed(self.fine, lambda logits, tokens: logits * _by_token(tokens, 1.0, 2.0**-4, 2.0**-8, 0.0))
        return flatter, 7.0 + self.bias / 8

    def negative_biases(self) -> tuple[Rows, np.ndarray]:
        """Every key is below zero, so zero cannot stand for an expert that is ruled out or already taken."""
        return _changed(self.fine, lambda logits, tokens: logits - _by_token(tokens, 0.0, 4.0)), self.bias - 4.0

    def large_biases(self) -> tuple[Rows, np.ndarray]:
        return self.fine, 32 * self.bias

    def every_expert(self) -> tuple[Rows, np.ndarray]:
        """Token t favours expert t alone, which also lifts a group's best and not its second best."""

        def favoured(logits: Tensor, tokens: Tensor) -> Tensor:
            own = torch.arange(self.experts, device=tokens.device) == (tokens % self.experts)[:, None]
            return (logits - _by_token(tokens // self.experts, 4.0, 0.0)).masked_fill(own, 5.0)

        return _changed(self.fine, favoured), self.bias / 4

    def spread(self) -> tuple[Rows, np.ndarray]:
        return _changed(self.fine, lambda logits, tokens: logits * _by_token(tokens, 2.0, 4.0)), self.bias

    def huge(self) -> tuple[Rows, np.ndarray]:
        """Past where FP32's exponential overflows, and where a sigmoid is 1."""

        def huge(logits: Tensor, tokens: Tensor) -> Tensor:
            steep = logits * _by_token(tokens, 1.0, 16.0, 64.0, 2.0**12, 2.0**100)
            return steep + _by_token(tokens, 0.0, 20.0, 100.0, 1000.0)

        return _changed(self.fine, huge), self.bias

    def far_below_zero(self) -> tuple[Rows, np.ndarray]:
        depths = 8.0, 12.0, 16.0, 20.0, 30.0, 60.0, 120.0, 2.0**14
        return _changed(self.fine, lambda logits, tokens: logits - _by_token(tokens, *depths)), 0 * self.bias

    def near_zero(self) -> tuple[Rows, np.ndarray]:
        return _changed(self.fine, lambda logits, tokens: logits * _by_token(tokens, 2.0**-30, 2.0**-90)), self.bias

    def not_finite(self) -> tuple[Rows, np.ndarray]:
        """Every third row is spoilt, throughout or at a few experts."""

        def spoilt(logits: Tensor, tokens: Tensor) -> Tensor:
            few = (torch.arange(self.experts, device=tokens.device) + tokens[:, None]) % 7 == 0
            where = (tokens % 3 == 0)[:, None] & (few | (tokens // 3 % 2 == 0)[:, None])
            return _by_token(tokens // 6, NAN, INFINITY, -INFINITY).where(where, logits)

        return _changed(self.fine, spoilt), self.bias

    def _stepped_bias(self) -> np.ndarray:
        return self.rng.integers(-1, 2, self.experts) * self.size / 4


Values = Callable[[_Maker], tuple[Rows, np.ndarray]]
CHOICES: dict[str, Values] = {
    "normal logits": _Maker.ordinary,
    "BF16 logits": _Maker.exact,
    "ties": _Maker.ties,
    "ties, with no bias to break them": _Maker.ties_without_bias,
    "logits that lie close together": _Maker.close_logits,
    "logits that lie far apart": _Maker.spread,
    "negative logits and biases": _Maker.negative_biases,
    "each expert favoured in turn": _Maker.every_expert,
}
BIASES: dict[str, Values] = {"biases close together near 7": _Maker.close_biases, "large biases": _Maker.large_biases}
EXTREMES: dict[str, Values] = {
    "huge logits": _Maker.huge,
    "logits far below zero": _Maker.far_below_zero,
    "logits near zero": _Maker.near_zero,
    "NaN and infinite rows": _Maker.not_finite,
}
_VALUES: dict[str, Values] = {"exact": _Maker.exact, "sensitive": _Maker.sensitive, "ordinary": _Maker.ordinary}
_VALUES |= CHOICES | BIASES | EXTREMES


def router_batch(spec: InputSpec, values: str, routes: Routes) -> RouterBatch:
    geometry = spec.geometry
    logits, bias = _VALUES[values](_Maker(spec))
    return RouterBatch(
        routes=routes,
        weights=torch.zeros(len(routes.ids), 0),
        x=logits,
        grad=rows.normal(8 * spec.seed + 3, geometry.top_k),
        geometry=geometry,
        bias=torch.from_numpy(bias).float() if geometry.router.bias else None,
        precision=Precision(small_scores=values in EXTREMES),
    )
