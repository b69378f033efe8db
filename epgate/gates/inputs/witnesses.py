"""Inputs on which a neighbouring program must give other BF16 bits.

On random data two FP32 programs differ in about one output in 17,000, because the last rounding hides the rest.
A witness brings the difference into the leading bits, by cancellation or by sitting on a rounding boundary.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class _Grid:
    rng: np.random.Generator
    tokens: int
    k: int
    hidden: int

    def signs(self, *shape: int) -> Floats:
        return self.rng.integers(0, 2, shape) * 2.0 - 1

    def powers(self, low: int, high: int, *shape: int) -> Floats:
        return np.exp2(self.rng.integers(low, high + 1, shape).astype(np.float64))

    def rows(self) -> Floats:
        """[T,K,H], magnitudes in [1,2), every one a BF16 number."""
        shape = (self.tokens, self.k, self.hidden)
        return self.signs(*shape) * self.rng.integers(128, 256, shape) / 128

    def weights(self, *shape: int) -> Floats:
        """In [1/2,1), with all 24 bits in use."""
        return (self.rng.integers(2**23, 2**24, shape or (self.tokens, self.k)) | 1) / 2.0**24

    def one_slot(self) -> NDArray[np.bool_]:
        """[T,K,H], marking one slot in each column; every slot has its turn."""
        turn = np.arange(self.tokens)[:, None, None] + np.arange(self.hidden)
        return np.equal(turn % self.k, np.arange(self.k)[:, None])

    def two_slots(self) -> Floats:
        """[T,K,H], +1 on one slot and -1 on another in each column; every pair has its turn."""
        first, second = np.triu_indices(self.k, 1) if self.k > 1 else (np.zeros(1, np.int64), np.ones(1, np.int64))
        turn = np.arange(self.tokens * self.hidden).reshape(self.tokens, 1, self.hidden) % len(first)
        slot = np.arange(self.k)[:, None]
        return np.equal(first[turn], slot).astype(np.float64) - np.equal(second[turn], slot)


def _pair(g: _Grid, others: float) -> tuple[Floats, Floats]:
    # Weights a power of two apart, so that BF16 rows can make two products exact opposites.
    scale = g.powers(-2, 1, g.tokens, g.k)
    pair = g.two_slots()
    large = pair * g.rows()[:, :1] * g.powers(17, 21, g.tokens, 1, g.hidden) / scale[:, :, None]
    return np.where(pair != 0, large, others * g.rows()), g.weights(g.tokens, 1) * scale


def _cancelling(g: _Grid) -> tuple[Floats, Floats]:
    """Two large products cancel. What is added between them is rounded coarsely, so order shows."""
    return _pair(g, 1.0)


def _residual(g: _Grid) -> tuple[Floats, Floats]:
    """Two products cancel and nothing else is added. A fused add leaves the first one's rounding error."""
    return _pair(g, 0.0)


def _double_rounding(g: _Grid) -> tuple[Floats, Floats]:
    """The sum lies just past an FP32 midpoint, itself next to a BF16 one. Through FP64 it falls on both."""
    terms, weights = np.zeros((g.tokens, g.k, g.hidden)), g.weights()
    token = np.arange(g.tokens)
    second = g.k - 1 - token % max(g.k - 1, 1)
    first = g.rng.integers(0, np.maximum(second, 1))
    scale = g.signs(g.tokens, g.hidden) * g.powers(-8, 8, g.tokens, g.hidden)
    # 205 * 5237765 = 2**30 + 1
    terms[token, second], weights[token, second] = 205 * scale, 5237765 * 2.0**-54
    terms[token, first], weights[token, first] = scale, 1 + 2.0**-8
    return terms, weights


def _ties(g: _Grid) -> tuple[Floats, Floats]:
    """One product a column, on a BF16 midpoint or one FP32 step to either side."""
    token, slot = np.indices((g.tokens, g.k))
    weights = 1 + (2 * g.rng.integers(0, 128, token.shape) + 1) * 2.0**-8 + ((token + slot) % 3 - 1) * 2.0**-23
    return g.one_slot() * np.sign(g.rows()) * g.powers(-8, 8, g.tokens, g.k, g.hidden), weights


def _lone(g: _Grid) -> tuple[Floats, Floats]:
    """One product a column, so a narrowed or rescaled weight has nowhere to hide."""
    return g.one_slot() * g.rows(), g.weights() * g.signs(g.tokens, g.k) * g.powers(-30, 20, g.tokens, g.k)


def _swamping(g: _Grid) -> tuple[Floats, Floats]:
    """One term is 1, and each of the others is just too small to move a BF16 accumulator that holds it."""
    terms = np.where(g.one_slot(), 1.0, 2.0**-8 * 255 / 256) * g.signs(g.tokens, 1, g.hidden)
    return terms, np.ones((g.tokens, g.k))


def _tiny(g: _Grid) -> tuple[Floats, Floats]:
    """Subnormals and zeros of both signs. Flushing shows, and so does a sum that does not start from +0."""
    terms = np.floor(g.rows() * 32) * 2.0**-133
    terms[:, :, 0::4] = -0.0
    terms[:, :, 1::4] *= g.one_slot()[:, :, 0 : terms[:, :, 1::4].shape[2]]
    return terms, g.weights() * 2


def _below_one(g: _Grid) -> tuple[Floats, Floats]:
    """Every magnitude is under 1, which is where lossy wire formats switch on."""
    return g.rows() * g.powers(-6, -2, g.tokens, g.k, g.hidden), g.weights()


def _wide(g: _Grid) -> tuple[Floats, Floats]:
    """Columns far outside FP16's range, on both sides."""
    return g.rows() * g.powers(-100, 100, g.tokens, 1, g.hidden), g.weights()


FAMILIES: dict[str, Callable[[_Grid], tuple[Floats, Floats]]] = {
    "lone": _lone,
    "ties": _ties,
    "swamping": _swamping,
    "residual": _residual,
    "cancelling": _cancelling,
    "double-rounding": _double_rounding,
    "tiny": _tiny,
    "below-one": _below_one,
    "wide": _wide,
}


def witnesses(family: str, tokens: int, top_k: int, hidden: int, seed: int) -> tuple[Tensor, Tensor]:
    """BF16 terms [T,K,H] and FP32 weights [T,K]."""
    terms, weights = FAMILIES[family](_Grid(np.random.default_rng(seed), tokens, top_k, hidden))
    return torch.from_numpy(terms).bfloat16(), torch.from_numpy(weights).float()
