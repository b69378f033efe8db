"""`canonical_v1` on the CPU. In NumPy, whose calls are cheap on small inputs and never fuse or reorder arithmetic."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

# Elements in one working array, so that a step's temporaries stay in the L2 cache.
_FORWARD_BLOCK = 1 << 14
_BACKWARD_BLOCK = 1 << 16


@np.errstate(all="ignore")
def forward(rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
    source, index = _bits(rows), slot_to_row.numpy()
    (tokens, top_k), hidden = index.shape, rows.shape[1]
    # An inactive slot adds +0 * -0, and adding -0 changes nothing, not even the sign of a zero.
    scale = np.where(index >= 0, weights.numpy(force=True), np.float32(-0.0)).astype(np.float64)
    out = np.empty((tokens, hidden), np.uint16)
    for block in _blocks(tokens, hidden, _FORWARD_BLOCK):
        picked = _gather(source, index[block].T)
        total = np.zeros(picked.shape[1:], np.float32)
        for slot in range(top_k):
            product = picked[slot].astype(np.float64)
            product *= scale[block, slot, None]  # 8 bits by 24: exact
            total = _add_rounding_once(product, total.astype(np.float64))
        out[block] = _round(total)
    return _bf16(out)


@np.errstate(all="ignore")
def backward(
    grad: Tensor, rows: Tensor | None, slot_to_row: Tensor, weights: Tensor | None, row_count: int
) -> tuple[Tensor | None, Tensor | None]:
    upstream, index = _bits(grad), slot_to_row.numpy()
    token, slot = np.nonzero(index >= 0)
    row, hidden = index[token, slot], grad.shape[1]
    source = None if rows is None else _bits(rows)
    scale = None if weights is None else weights.numpy(force=True)[token, slot]
    row_grad = np.zeros((0 if scale is None else row_count, hidden), np.uint16)
    weight_grad = np.zeros(index.shape, np.float32)
    for block in _blocks(len(row), hidden, _BACKWARD_BLOCK):
        wide = _widen(upstream[token[block]])
        if scale is not None:
            row_grad[row[block]] = _round(wide * scale[block, None])
        if source is not None:
            weight_grad[token[block], slot[block]] = _tree_sum(wide * _widen(source[row[block]]))
    weight_grad.view(np.uint32)[np.isnan(weight_grad)] = 0x7FFFFFFF
    return None if scale is None else _bf16(row_grad), None if source is None else torch.from_numpy(weight_grad)


def map_fault(slot_to_row: Tensor, row_count: int) -> str | None:
    """The first row that is out of range or serves two slots, in words."""
    index = slot_to_row.numpy()
    outside = (index < -1) | (index >= row_count)
    if outside.any():
        token, slot = np.argwhere(outside)[0]
        return f"token {token}, slot {slot} claims row {index[token, slot]}, but there are {row_count} rows"
    shared = np.bincount(index[index >= 0]) > 1
    if shared.any():
        first, second = np.argwhere(index == shared.argmax())[:2]
        return (
            f"row {shared.argmax()} serves two slots: "
            f"token {first[0]}, slot {first[1]} and token {second[0]}, slot {second[1]}"
        )
    return None


def _add_rounding_once(a: Array, b: Array) -> Array:
    """The exact sum of two FP64 arrays, rounded to FP32.

    Rounding to FP64 and then to FP32 can go wrong at a tie. It cannot if an inexact FP64 sum is first moved to
    whichever of the true sum's two neighbours is odd.
    """
    total: Array = a + b
    # Taking the larger term from the sum is exact, so one of these two shows any error.
    inexact = (total - a != b) | (total - b != a)
    if inexact.any():
        at = np.nonzero(inexact & np.isfinite(total))
        a, b, near = a[at], b[at], total[at]
        error = np.where(np.abs(a) >= np.abs(b), b - (near - a), a - (near - b))
        total[at] = np.where(near.view(np.int64) & 1, near, np.nextafter(near, np.copysign(np.inf, error)))
    return total.astype(np.float32)


def _tree_sum(terms: Array) -> Array:
    while terms.shape[1] > 1:
        if terms.shape[1] % 2:
            terms = np.concatenate([terms, np.zeros((len(terms), 1), np.float32)], axis=1)
        terms = terms[:, 0::2] + terms[:, 1::2]
    total: Array = terms[:, 0] + np.float32(0.0)
    return total


def _blocks(count: int, hidden: int, elements: int) -> Iterator[slice]:
    if hidden:
        step = max(1, elements // hidden)
        for start in range(0, count, step):
            yield slice(start, start + step)


def _gather(source: Array, index: Array) -> Array:
    """These rows in FP32, and +0 for -1, without touching any other row."""
    active = index >= 0
    if active.all():
        return _widen(source[index])
    picked = np.zeros((*index.shape, source.shape[1]), np.uint16)
    picked[active] = source[index[active]]
    return _widen(picked)


def _bits(tensor: Tensor) -> Array:
    return tensor.detach().resolve_neg().view(torch.uint16).numpy()


def _bf16(bits: Array) -> Tensor:
    return torch.from_numpy(bits).view(torch.bfloat16)


def _widen(bits: Array) -> Array:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)


def _round(values: Array) -> Array:
    """FP32 to the bits of BF16. Torch's own conversion picks a NaN by the element's place in a vector."""
    bits = values.view(np.uint32)
    rounded: Array = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    rounded[np.isnan(values)] = 0x7FFF
    return rounded
