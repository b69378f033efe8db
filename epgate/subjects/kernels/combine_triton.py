# mypy: disable-error-code="untyped-decorator"
"""`canonical_v1` on CUDA. Every offset is 64-bit, every element has one writer, and no sum uses an atomic.

No kernel is compiled for a particular T, N or H: the width comes as a number of vectors of VECTOR elements, which is
all that the compiler needs for 16-byte accesses.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from epgate.subjects.kernels import combine_cpu
from epgate.subjects.kernels.launch import Launcher, aligned, can_start_early
from epgate.subjects.protocols import ceil_div

# Tiles are powers of two. They change the speed and never the bits.
_FORWARD_COLUMNS, _FORWARD_WARPS = 512, 1
_BACKWARD_SLOTS, _BACKWARD_COLUMNS, _BACKWARD_WARPS = 2, 1024, 2
_FINISH_ELEMENTS, _FINISH_ROWS = 2048, 16
_CHECK_SLOTS = 256
_MOST_UNROLLED = 16
# Enough to keep memory busy between two kernels. More would delay the earlier one.
_EARLY_SLOTS = 4


def forward(rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), (row_count, hidden) = slot_to_row.shape, rows.shape
    out = rows.new_empty((tokens, hidden))
    vector = 1 if hidden % 8 else 8
    device, programs = rows.get_device(), tokens * ceil_div(hidden, _FORWARD_COLUMNS)
    arguments = (aligned(rows), out, slot_to_row.contiguous(), weights.contiguous(), row_count, hidden // vector)
    early = can_start_early(device)
    constants = (vector, top_k, max(1, min(top_k, _MOST_UNROLLED)), _FORWARD_COLUMNS, early, _EARLY_SLOTS)
    _forward(device, programs, _FORWARD_WARPS, arguments, *constants, early=early)
    return out


def backward(
    grad: Tensor, rows: Tensor | None, slot_to_row: Tensor, weights: Tensor | None, row_count: int
) -> tuple[Tensor | None, Tensor | None]:
    slots, top_k, hidden, device = slot_to_row.numel(), slot_to_row.shape[1], grad.shape[1], grad.get_device()
    vector = 1 if hidden % 8 else 8
    parts = ceil_div(hidden, _BACKWARD_COLUMNS)
    row_grad = claimed = partials = weight_grad = None
    if weights is not None:
        weights = weights.contiguous()
        row_grad, claimed = grad.new_empty((row_count, hidden)), grad.new_zeros(row_count, dtype=torch.int8)
    if rows is not None:
        rows = aligned(rows)
        partials = grad.new_empty((slots, parts), dtype=torch.float32)
        weight_grad = grad.new_empty(slot_to_row.shape, dtype=torch.float32)
    wanted = (weights is not None, rows is not None, vector)
    sizes = (row_count, slots, hidden // vector, parts)

    arguments = (aligned(grad), rows, row_grad, claimed, partials, slot_to_row.contiguous(), weights, top_k, *sizes)
    tile = (_BACKWARD_SLOTS, _BACKWARD_COLUMNS, _BACKWARD_COLUMNS.bit_length() - 1)
    _backward(device, ceil_div(slots, _BACKWARD_SLOTS) * parts, _BACKWARD_WARPS, arguments, *wanted, *tile)

    levels = max(4, (parts - 1).bit_length())
    sums = max(1, _FINISH_ELEMENTS >> levels)
    programs = max(ceil_div(slots, sums), ceil_div(row_count, _FINISH_ROWS))
    _finish(
        device, programs, 4, (row_grad, claimed, partials, weight_grad, *sizes), *wanted, _FINISH_ROWS, sums, levels
    )
    return row_grad, weight_grad


def map_fault(slot_to_row: Tensor, row_count: int) -> str | None:
    marks = slot_to_row.new_zeros(row_count + 1, dtype=torch.int32)
    slots = slot_to_row.numel()
    arguments = (marks, slot_to_row.contiguous(), row_count, slots)
    _check_map(marks.get_device(), ceil_div(slots, _CHECK_SLOTS), 4, arguments, _CHECK_SLOTS)
    return combine_cpu.map_fault(slot_to_row.cpu(), row_count) if marks[row_count] else None


@triton.jit
def _prefetch(address: tl.tensor) -> None:
    """Into the L2 cache, which every writer goes through, so what is there cannot go stale."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1)


@triton.jit
def _prefetch_bytes(address: tl.tensor, count: tl.tensor) -> None:
    """Both are multiples of 16."""
    tl.inline_asm_elementwise(
        "{.reg .pred some; setp.gt.s32 some, $2, 0; @some cp.async.bulk.prefetch.L2.global [$1], $2;}",
        "=r,l,r",
        [address, count],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@Launcher
@triton.jit(do_not_specialize=["slot_to_row", "weights", "row_count", "vectors"])
def _forward(
    rows: tl.tensor,
    out: tl.tensor,
    slot_to_row: tl.tensor,
    weights: tl.tensor,
    row_count: tl.int64,
    vectors: tl.int32,
    VECTOR: tl.constexpr,
    TOP_K: tl.constexpr,
    UNROLL: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
    EARLY_SLOTS: tl.constexpr,
) -> None:
    hidden = vectors * VECTOR
    parts = tl.cdiv(hidden, COLUMNS)
    token = (tl.program_id(0) // parts).to(tl.int64)
    start = tl.program_id(0) % parts * COLUMNS
    columns = start + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    if EARLY:
        # Until the wait, the previous kernel may still be running, so memory may only be prefetched.
        if TOP_K > 0:
            _prefetch(weights + token * TOP_K)
            # The map may not be written yet, so it is a guess here, and is read again after the wait.
            lane = tl.arange(0, 32)
            guess = tl.load(slot_to_row + token * TOP_K + lane, lane < TOP_K, other=-1, volatile=True)
            if VECTOR == 8:
                wanted = (lane < EARLY_SLOTS) & (guess.to(tl.uint64) < row_count.to(tl.uint64))
                _prefetch_bytes(
                    rows + guess * hidden + start, tl.where(wanted, 2 * tl.minimum(COLUMNS, hidden - start), 0)
                )
        # Before the wait, so that the next kernel's prefetch fills this one's gap. Its own wait covers both kernels.
        gdc_launch_dependents()
        gdc_wait()
    for first in range(0, TOP_K, UNROLL):
        # All the loads are issued before the first is used, so that their latencies overlap.
        at = token * TOP_K + first
        row: tl.tuple = ()
        weight: tl.tuple = ()
        values: tl.tuple = ()
        for k in tl.static_range(UNROLL):
            weight += (tl.load(weights + at + k, first + k < TOP_K, other=0.0),)
        for k in tl.static_range(UNROLL):
            row += (tl.load(slot_to_row + at + k, first + k < TOP_K, other=-1),)
        for k in tl.static_range(UNROLL):
            present = row[k].to(tl.uint64) < row_count.to(tl.uint64)
            # Each row is read once, so it gives way in the cache to what has been prefetched.
            address, mask = rows + row[k] * hidden + columns, (columns < hidden) & present
            values += (tl.load(address, mask, other=0.0, eviction_policy="evict_first"),)
        for k in tl.static_range(UNROLL):
            # A map that was never admitted gives NaN, not a read outside `rows`.
            scale = tl.where(row[k] < row_count, weight[k], float("nan"))
            # An inactive slot adds +0 * -0, which changes nothing. Triton would read a literal -0.0 as +0.
            scale = tl.where(row[k] < 0, -(2**31), scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
            total = tl.fma(values[k].to(tl.float32), scale, total)
    tl.store(out + token * hidden + columns, total.to(tl.bfloat16), columns < hidden)


@triton.jit
def _tree_sum(terms: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """[n, 2^LEVELS] -> [n], by neighbouring pairs. A sum of two is the only `tl.sum` whose order is defined."""
    for _ in tl.static_range(LEVELS):
        terms = tl.sum(tl.reshape(terms, [terms.shape[0], terms.shape[1] // 2, 2]), 2)
    return tl.reshape(terms, [terms.shape[0]])


@Launcher
@triton.jit(do_not_specialize=["slot_to_row", "weights", "top_k", "row_count", "slots", "vectors", "parts"])
def _backward(
    grad: tl.tensor,
    rows: tl.tensor,
    row_grad: tl.tensor,
    claimed: tl.tensor,
    partials: tl.tensor,
    slot_to_row: tl.tensor,
    weights: tl.tensor,
    top_k: tl.int32,
    row_count: tl.int64,
    slots: tl.int64,
    vectors: tl.int32,
    parts: tl.int32,
    FOR_ROWS: tl.constexpr,
    FOR_WEIGHTS: tl.constexpr,
    VECTOR: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """One tile of slots by columns: its row gradients, and its subtree of each weight gradient."""
    hidden = vectors * VECTOR
    part = tl.program_id(0) % parts
    slot = (tl.program_id(0) // parts).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    columns = (part * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    row = tl.load(slot_to_row + slot, slot < slots, other=-1)
    active = (row >= 0) & (row < row_count)
    mask = active[:, None] & (columns < hidden)
    place = row[:, None] * hidden + columns
    upstream = tl.load(grad + (slot // top_k)[:, None] * hidden + columns, mask, other=0.0).to(tl.float32)
    if FOR_WEIGHTS:
        values = tl.load(rows + place, mask, other=0.0)
    if FOR_ROWS:
        weight = tl.load(weights + slot, slot < slots, other=0.0)
        tl.store(row_grad + place, (upstream * weight[:, None]).to(tl.bfloat16), mask)
        tl.store(claimed + row, 1, active & (part == 0))
    if FOR_WEIGHTS:
        tl.store(partials + slot * parts + part, _tree_sum(upstream * values.to(tl.float32), LEVELS), slot < slots)


@Launcher
@triton.jit(do_not_specialize=["row_count", "slots", "vectors", "parts"])
def _finish(
    row_grad: tl.tensor,
    claimed: tl.tensor,
    partials: tl.tensor,
    weight_grad: tl.tensor,
    row_count: tl.int64,
    slots: tl.int64,
    vectors: tl.int32,
    parts: tl.int32,
    FOR_ROWS: tl.constexpr,
    FOR_WEIGHTS: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """The top of each weight gradient's tree, and zeros for the rows that no slot claimed."""
    program = tl.program_id(0).to(tl.int64)
    if FOR_WEIGHTS and program * SLOTS < slots:
        slot = program * SLOTS + tl.arange(0, SLOTS)
        part = tl.arange(0, 1 << LEVELS)[None, :]
        terms = tl.load(partials + slot[:, None] * parts + part, (slot < slots)[:, None] & (part < parts), other=0.0)
        tl.store(weight_grad + slot, _tree_sum(terms, LEVELS) + 0.0, slot < slots)
    if FOR_ROWS:
        hidden = vectors * VECTOR
        row = program * ROWS + tl.arange(0, ROWS)
        unclaimed = tl.load(claimed + row, row < row_count, other=1) == 0
        if tl.max(unclaimed.to(tl.int32)) > 0:
            for first in range(0, hidden, 256):
                columns = (first + tl.arange(0, 256))[None, :]
                tl.store(row_grad + row[:, None] * hidden + columns, 0.0, unclaimed[:, None] & (columns < hidden))


@Launcher
@triton.jit(do_not_specialize=["slot_to_row", "row_count", "slots"])
def _check_map(
    marks: tl.tensor, slot_to_row: tl.tensor, row_count: tl.int64, slots: tl.int64, SLOTS: tl.constexpr
) -> None:
    """Marks each claimed row, and sets the mark after the last row on any fault."""
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    row = tl.load(slot_to_row + slot, slot < slots, other=-1)
    inside = (row >= 0) & (row < row_count)
    taken = tl.atomic_xchg(marks + row, 1, inside, sem="relaxed") != 0
    tl.store(marks + row_count + tl.zeros_like(row), 1, tl.where(inside, taken, row != -1))
