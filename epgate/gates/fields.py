"""Rows of values as a function of seed and position, so that a rank makes only those that it needs."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epgate.gates.routing import Ints

# (token numbers [n], slots [n]) -> BF16 [n,H]
Field = Callable[[Ints, Ints], Tensor]

STAMP = 3  # columns that spell out the token's number, so that no two rows are alike


def _mix(keys: NDArray[np.uint32]) -> NDArray[np.uint32]:
    keys = (keys ^ (keys >> 16)) * np.uint32(0x7FEB352D)
    keys = (keys ^ (keys >> 15)) * np.uint32(0x846CA68B)
    return (keys ^ (keys >> 16)).astype(np.uint32, copy=False)


@lru_cache(4)
def _columns(hidden: int) -> NDArray[np.uint32]:
    return _mix(np.arange(1, hidden + 1, dtype=np.uint32)) | np.uint32(1)


def _hashed(seed: int, hidden: int, tokens: Ints, slots: Ints) -> NDArray[np.uint16]:
    row = _mix((tokens * 1021 + slots + seed * 0x9E3779B1 % 2**32).astype(np.uint32))
    bits = row[:, None] * _columns(hidden)
    bits ^= bits >> 15
    bits *= np.uint32(0x846CA68B)
    return (bits >> 16).astype(np.uint16)


def _bf16(bits: NDArray[np.uint16]) -> Tensor:
    return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)


def noise(seed: int, hidden: int) -> Field:
    """Either sign, over four binades. Tokens differ in scale, from all far below 1 to all far above."""

    def field(tokens: Ints, slots: Ints) -> Tensor:
        exponent = 117 + 4 * ((tokens + seed % 5) % 5)
        return _bf16((_hashed(seed, hidden, tokens, slots) & 0x81FF) + (exponent << 7).astype(np.uint16)[:, None])

    return field


def integers(seed: int, hidden: int, most: int) -> Field:
    """Whole numbers of either sign, from 1 to `most` in size."""

    def field(tokens: Ints, slots: Ints) -> Tensor:
        bits = _hashed(seed, hidden, tokens, slots)
        return torch.from_numpy((1 + (bits >> 1) % most) * (1 - 2 * (bits & 1).astype(np.float32))).bfloat16()

    return field


def patterns(hidden: int) -> Field:
    """All 65,536 bit patterns in turn, in the columns past the stamp."""

    def field(tokens: Ints, slots: Ints) -> Tensor:
        return _bf16(((tokens[:, None] * (hidden - STAMP) + np.arange(hidden)) * 40503).astype(np.uint16))

    return field


def table(rows: Tensor) -> Field:
    """Look rows up in [P,K,H] or [P,1,H]; token t takes entry t mod P."""
    return lambda tokens, slots: rows[
        torch.from_numpy(tokens % max(len(rows), 1)), torch.from_numpy(slots % rows.shape[1])
    ]


def either(chosen: Tensor, first: Field, second: Field) -> Field:
    """`first` for the tokens that are `chosen` [G], and `second` for the rest."""
    return lambda tokens, slots: torch.where(chosen[tokens][:, None], first(tokens, slots), second(tokens, slots))


def one_slot_a_column(inner: Field, top_k: int) -> Field:
    """Zero but for one slot in each column; the slots take turns."""

    def field(tokens: Ints, slots: Ints) -> Tensor:
        rows = inner(tokens, slots)
        turn = (tokens[:, None] // 2 + np.arange(rows.shape[1])) % top_k
        return rows.masked_fill(torch.from_numpy(turn != slots[:, None]), 0.0)

    return field


def blanks(inner: Field) -> Field:
    """Tokens 1, 2 and 3 are all +0, all -0 and all NaN, which might be taken for padding."""

    def field(tokens: Ints, slots: Ints) -> Tensor:
        rows = inner(tokens, slots)
        for token, value in enumerate((0.0, -0.0, float("nan")), 1):
            rows[torch.from_numpy(tokens == token)] = value
        return rows

    return field


def stamped(inner: Field) -> Field:
    def field(tokens: Ints, slots: Ints) -> Tensor:
        rows = inner(tokens, slots)
        width = min(STAMP, rows.shape[1])
        digits = (tokens[:, None] >> 9 * np.arange(width)) + tokens[:, None] * (np.arange(width) > 0) & 0x1FF
        rows[:, :width] = _bf16((digits + (126 << 7)).astype(np.uint16))
        return rows

    return field


def poisoned(inner: Field, every: int) -> Field:
    """Every `every`-th token is NaN and infinities, starting with token 0."""

    def field(tokens: Ints, slots: Ints) -> Tensor:
        rows = inner(tokens, slots)
        poison = torch.tensor([float("nan"), float("inf"), float("-inf")], dtype=rows.dtype)
        rows[torch.from_numpy(tokens % every == 0)] = poison[torch.arange(rows.shape[1]) % 3]
        return rows

    return field


def scaled(inner: Field, factor: float) -> Field:
    return lambda tokens, slots: inner(tokens, slots) * factor


def positive(inner: Field) -> Field:
    return lambda tokens, slots: inner(tokens, slots).abs()
