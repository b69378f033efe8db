"""What the grouped GEMMs need to know of received ids and scores: its form, and its derivation in plain PyTorch."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from epgate.subjects.bridge.gemm import Groups
from epgate.subjects.bridge.scales import CHANNELS, TILE_BYTES, TILE_ROWS, tile_scales
from epgate.subjects.protocols import ceil_div


class Metadata(NamedTuple):
    """A route is an active slot. Routes are numbered by received row, then slot; the GEMMs' P rows go by expert.

    Indices are int32 unless stated. Nothing here has a gradient.
    """

    slot_to_row: Tensor  # int64 [N,K]: a slot's GEMM row, or -1
    offsets: Tensor  # [L+1]: where each expert's rows start, padding included
    ends: Tensor  # [L]: where its real rows end
    gather: Tensor  # [P]: GEMM row -> received row; 0 on padding
    scatter: Tensor  # [P]: GEMM row -> route; TK on padding
    reverse: Tensor  # [TK]: route -> GEMM row
    token_offsets: Tensor  # [N+1]: a received row's first route
    source: Tensor  # [TK]: route -> row * K + slot
    scores: Tensor  # FP32 [P]: by route, then zeros
    scales: Tensor  # uint8 [ceil(P/128), ceil(G/4), 512]; G is 0 without scales
    # The gated GEMM's outputs, uninitialised until it runs.
    pre: Tensor  # [P,2I], gate half first
    post: Tensor  # [P,I]
    pre_scales: Tensor  # uint8 [P,2I/32] for FP8 outputs; else no columns
    post_scales: Tensor  # uint8 [P/128,I/128,512] for FP8 outputs; else no tiles


def groups_of(meta: Metadata) -> Groups:
    return Groups(meta.offsets[:-1], meta.ends, len(meta.gather))


class Sizes(NamedTuple):
    """Known on the host, so that nothing waits for the device."""

    experts: int
    routes: int
    padded: int
    block: int
    intermediate: int
    fp8: bool


_Piece = tuple[torch.dtype, tuple[int, ...]]


def padding_of(counts: Sequence[int], block: int) -> int:
    return sum([-count % block for count in counts])


def sizes_of(counts: Sequence[int], slots: int, block: int, intermediate: int, fp8: bool) -> Sizes:
    if not isinstance(counts, (list, tuple)) or type(routes := sum(counts)) is not int:
        raise TypeError("counts must be a list of ints, one for each local expert")
    if not counts or min(counts) < 0 or routes > slots:
        raise ValueError(
            f"counts is {counts}, required one count for each expert, none negative, at most {slots} in all"
        )
    padded = routes + padding_of(counts, block)
    if max(slots, padded) >= 2**31 - 2**21:
        raise ValueError(f"{slots} slots and {padded} padded rows do not fit 32-bit indices")
    if fp8 and (block % TILE_ROWS or intermediate % 128):
        raise ValueError(
            f"FP8 outputs need block and intermediate to be multiples of 128, not {block} and {intermediate}"
        )
    return Sizes(len(counts), routes, padded, block, intermediate, fp8)


def count_routes(ids: Tensor, experts: int) -> list[int]:
    """For a transport that gives no counts. This waits for the device."""
    histogram = torch.bincount(ids.reshape(-1).clamp(-2, experts) + 2, minlength=experts + 3).tolist()
    if histogram[0] or histogram[-1]:
        row, slot = ((ids < -1) | (ids >= experts)).nonzero()[0].tolist()
        raise ValueError(f"row {row}, slot {slot} has expert id {int(ids[row, slot])}, required -1 to {experts - 1}")
    return histogram[2:-1]


def check_counts(ids: Tensor, sizes: Sizes) -> None:
    """The native operation's own checks, for the fallback. On CUDA a breach is a device-side assertion."""
    if ids.is_cpu:
        if sizes_of(count_routes(ids, sizes.experts), ids.numel(), *sizes[3:]) != sizes:
            raise ValueError("counts do not match the ids")
        return
    found = torch.zeros(sizes.experts + 3, dtype=torch.int64, device=ids.device)
    bins = ids.reshape(-1).long().clamp(-2, sizes.experts) + 2
    counts = found.scatter_add_(0, bins, torch.ones_like(bins))[2:-1]
    padded = (counts + -counts % sizes.block).sum()
    holds = (found[0] + found[-1] == 0) & (counts.sum() == sizes.routes) & (padded == sizes.padded)
    torch._assert_async(holds, "counts do not match the ids")


def derive_in_torch(ids: Tensor, scores: Tensor, scales: Tensor | None, sizes: Sizes) -> Metadata:
    """Bit-equal to the native operation. Every shape comes from `sizes`, so it never waits for the device."""
    (rows, top_k), device = ids.shape, ids.device
    experts, routes, padded, block = sizes[:4]
    flat = ids.reshape(-1)
    active = flat >= 0
    source = torch.nonzero_static(active, size=routes).view(-1)
    # Narrow keys take fewer radix passes.
    keys = flat[source].to(torch.uint8 if experts < 256 else torch.int32)
    by_expert, order = keys.sort(stable=True)
    bounds = torch.searchsorted(by_expert, torch.arange(experts + 1, dtype=keys.dtype, device=device), out_int32=True)
    slots, place = source[order], torch.arange(routes, dtype=torch.int32, device=device)
    offsets, ends, gather, scatter = bounds, bounds[1:], (slots // top_k).int(), order.int()
    by_route = scores.detach().reshape(-1)[source]
    if padded != routes:
        counts = bounds.diff()
        offsets = torch.nn.functional.pad((counts + -counts % block).cumsum(0, dtype=torch.int32), (1, 0))
        ends = offsets[:-1] + counts
        place += (offsets - bounds)[by_expert.int()]
        gather = gather.new_zeros(padded).index_put_((place,), gather)
        scatter = scatter.new_full((padded,), routes).index_put_((place,), scatter)
        by_route = torch.nn.functional.pad(by_route, (0, padded - routes))
    source32 = source.int()
    firsts = torch.arange(0, (rows + 1) * top_k, top_k, dtype=torch.int32, device=device)
    no_scales = (ceil_div(padded, TILE_ROWS), 0, TILE_BYTES)
    return Metadata(
        source.new_full((rows * top_k,), -1).scatter_(0, slots, place.long()).view(rows, top_k),
        offsets,
        ends,
        gather,
        scatter,
        torch.empty_like(place).scatter_(0, order, place),
        torch.searchsorted(source32, firsts, out_int32=True),
        source32,
        by_route,
        keys.new_empty(no_scales, dtype=torch.uint8) if scales is None else tile_scales(scales, gather),
        *(torch.empty(shape, dtype=dtype, device=device) for dtype, shape in _outputs(sizes)),
    )


def carve(arena: Tensor, ids: Tensor, scales: Tensor | None, sizes: Sizes) -> Metadata:
    """Name the parts of the native operation's one allocation, which `carve` in csrc/entry.h laid out."""
    experts, routes, padded = sizes[:3]
    indices = (experts + 1, experts, padded, padded, routes, len(ids) + 1, routes)
    pieces: list[_Piece] = [
        (torch.int64, ids.shape),
        *((torch.int32, (length,)) for length in indices),
        (torch.float32, (padded,)),
        (torch.uint8, (ceil_div(padded, TILE_ROWS), 0 if scales is None else scales.shape[1] // 4, TILE_BYTES)),
        *_outputs(sizes),
    ]
    tensors, start = [], 0
    for dtype, shape in pieces:
        length = prod(shape) * dtype.itemsize
        tensors.append(arena[start : start + length].view(dtype).view(shape))
        start += length + -length % 256
    return Metadata(*tensors)


def _outputs(sizes: Sizes) -> list[_Piece]:
    rows, width = sizes.padded, sizes.intermediate
    dtype, scaled = (torch.float8_e4m3fn, width) if sizes.fp8 else (torch.bfloat16, 0)
    return [
        (dtype, (rows, 2 * width)),
        (dtype, (rows, width)),
        (torch.uint8, (rows, 2 * scaled // CHANNELS)),
        (torch.uint8, (rows // TILE_ROWS, scaled // 128, TILE_BYTES)),
    ]
