# mypy: disable-error-code="untyped-decorator"
"""Delivery admission on CUDA: one kernel, one read by the host.

If each active slot's row bears that slot's own label, no row serves two slots. If there are also as many real rows as
active slots, none is unclaimed. So three sums decide it, with no atomics and no table of claims.
"""

import triton
import triton.language as tl
from torch import Tensor

from epgate.subjects.kernels.launch import Launcher
from epgate.subjects.protocols import ceil_div

_BLOCK, _WARPS, _MOST_PROGRAMS = 1024, 16, 64


def is_sound(
    labels: Tensor, slot_to_row: Tensor, expert_ids: Tensor, rank: int, sent: Tensor, received: Tensor
) -> bool:
    row_count, slots = labels.shape[0], slot_to_row.numel()
    programs = min(_MOST_PROGRAMS, ceil_div(max(row_count, slots, 1), _BLOCK))
    sums = slot_to_row.new_empty((3, programs))
    on_device = sent.is_cuda
    counts = (sent.contiguous(), received.contiguous()) if on_device else (None, None)
    tensors = (sums, labels.contiguous(), slot_to_row.contiguous(), expert_ids.contiguous(), *counts)
    sizes = (row_count, slots, slot_to_row.shape[1], rank, sent.shape[0])
    _count(labels.get_device(), programs, _WARPS, (*tensors, *sizes), on_device, _BLOCK)
    counted = 0
    if not on_device:
        there = sent.tolist()
        if there != received.tolist() or min(there) < 0:
            return False
        counted = sum(there)
    breaches, unclaimed, uncounted = map(sum, sums.tolist())
    return bool(breaches == 0 and unclaimed == 0 and uncounted == counted)


@Launcher
@triton.jit(do_not_specialize=range(1, 11))
def _count(
    sums: tl.tensor,
    labels: tl.tensor,
    slot_to_row: tl.tensor,
    expert_ids: tl.tensor,
    sent: tl.tensor,
    received: tl.tensor,
    row_count: tl.int64,
    slots: tl.int64,
    top_k: tl.int64,
    rank: tl.int32,
    world: tl.int32,
    WITH_COUNTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program's share of: breaches; real rows less active slots; real rows less the rows sent."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    breaches = tl.zeros([BLOCK], tl.int64)
    unclaimed = tl.zeros([BLOCK], tl.int64)
    uncounted = tl.zeros([BLOCK], tl.int64)
    for first in range(program.to(tl.int64) * BLOCK, tl.maximum(tl.maximum(slots, row_count), world), programs * BLOCK):
        at = first + tl.arange(0, BLOCK)
        row = tl.load(slot_to_row + at, at < slots, other=-1)
        expert = tl.load(expert_ids + at, at < slots, other=-1)
        real = (tl.load(labels + at * 4, at < row_count, other=-1) != -1).to(tl.int64)
        active = expert >= 0
        covered = active & (row >= 0) & (row < row_count)
        label = labels + row * 4
        source, token = tl.load(label, covered), tl.load(label + 1, covered)
        slot, routed = tl.load(label + 2, covered), tl.load(label + 3, covered)
        is_own = (slot >= 0) & (slot < top_k) & (token * top_k + slot == at) & (source == rank) & (routed == expert)
        sound = tl.where(active, covered & is_own, (expert == -1) & (row == -1))
        breaches += (~sound).to(tl.int64)
        unclaimed += real - active.to(tl.int64)
        uncounted += real
        if WITH_COUNTS:
            there, back = tl.load(sent + at, at < world, other=0), tl.load(received + at, at < world, other=0)
            # The upper limit keeps the sum from wrapping round.
            breaches += ((there != back) | (there < 0) | (there > row_count)).to(tl.int64)
            uncounted -= there
    tl.store(sums + program, tl.sum(breaches))
    tl.store(sums + programs + program, tl.sum(unclaimed))
    tl.store(sums + 2 * programs + program, tl.sum(uncounted))
