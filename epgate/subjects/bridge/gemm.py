"""The grouped GEMMs. A row's result depends on that row and its expert alone, and padding is never read."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from epgate.subjects.bridge.backend import Backend
from epgate.subjects.bridge.scales import scaled_rows
from epgate.subjects.kernels.arguments import require

Mode = Literal["beta", "add"]

# A BLAS picks its order of summation by shape, so the fallback only ever gives it this many rows.
_TILE = 16
_WEIGHT_ELEMENTS = 1 << 22  # widened at a time


class Groups(NamedTuple):
    """Expert e owns GEMM rows starts[e] up to ends[e], of `rows` in all."""

    starts: Tensor
    ends: Tensor
    rows: int

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Of the experts that have rows. This waits for the device."""
        for expert, (start, end) in enumerate(zip(self.starts.tolist(), self.ends.tolist(), strict=True)):
            if start < end:
                yield expert, slice(start, end)


class Rows(NamedTuple):
    """GEMM row r is values[gather[r]], or values[r] without a gather. Values are BF16, or E4M3 with scales."""

    values: Tensor
    gather: Tensor | None = None
    scales: Tensor | None = None  # contiguous uint8 [N,G]

    def take(self, span: slice) -> Tensor:
        """As BF16."""

        def chosen(tensor: Tensor) -> Tensor:
            return tensor[span] if self.gather is None else tensor.index_select(0, self.gather[span])

        if self.scales is None:
            return chosen(self.values)
        return scaled_rows(chosen(self.values.view(torch.uint8)).view(self.values.dtype), chosen(self.scales))


def multiply_rows(
    backend: Backend, rows: Rows, groups: Groups, weight: Tensor, out: Tensor | None = None, post: Tensor | None = None
) -> Tensor:
    """out[r] = weight[expert of r] @ rows[r], in BF16, for a weight of any strides. `post` takes SwiGLU of `out`."""
    width, depth = weight.shape[1:]
    if out is None:
        out = weight.new_empty((groups.rows, width))
    if backend.grouped_rows is not None:
        backend.grouped_rows(*rows, groups.starts, groups.ends, weight, out, post, None)
        backend.ran("grouped GEMM", backend.native)
        return out
    # FP64 besides the fixed tile: should a BLAS treat a tile's rows unequally, BF16 is still too coarse to show it.
    step = max(1, _WEIGHT_ELEMENTS // depth)
    for expert, span in groups.spans():
        count = span.stop - span.start
        tiles = out.new_zeros((count + -count % _TILE, depth), dtype=torch.float64)
        tiles[:count] = rows.take(span)
        for first in range(0, width, step):
            part = weight[expert, first : first + step].to(torch.float64, memory_format=torch.contiguous_format).T
            sums = tiles @ part if count <= _TILE else torch.cat([tile @ part for tile in tiles.split(_TILE)])
            out[span, first : first + step] = sums[:count]
        if post is not None:
            gate, up = out[span].double().chunk(2, dim=1)
            post[span] = torch.nn.functional.silu(gate) * up
    backend.ran("grouped GEMM", backend.fallback)
    return out


def multiply_weight(backend: Backend, left: Rows, right: Rows, groups: Groups, out: Tensor, mode: Mode) -> None:
    """For each expert, left^T @ right over its rows: added to an FP32 `out`, or written over a BF16 one.

    An idle expert's accumulator is not touched. No sum is split between writers, so both modes are deterministic.
    """
    shape = (len(groups.ends), left.values.shape[1], right.values.shape[1])
    overwrite = out.dtype == torch.bfloat16
    check_output("out", out, torch.bfloat16 if overwrite else torch.float32, shape, backend.device)
    if backend.grouped_weight is not None:
        epilogue = backend.grouped_weight(*left, *right, *groups, out, mode == "add")
        backend.ran("weight gradient", f"{epilogue}; {backend.native}")
        torch.autograd.graph.increment_version(out)
        return
    if overwrite:
        out.zero_()
    tile = out.new_empty(shape[1:], dtype=torch.float32)
    for expert, span in groups.spans():
        a, b = left.take(span).float().T, right.take(span).float()
        if overwrite:
            out[expert] = torch.mm(a, b, out=tile)
        elif mode == "beta":
            out[expert].addmm_(a, b)
        else:
            out[expert].add_(torch.mm(a, b, out=tile))
    epilogue = "BF16 store" if overwrite else "beta epilogue" if mode == "beta" else "add on store"
    backend.ran("weight gradient", f"{epilogue}; {backend.fallback}")


def check_output(name: str, out: Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    """Any strides will do, if the logical shape is right and every element has an address of its own."""
    require(name, out, dtype, shape, device)
    reach = 0
    for stride, size in sorted(zip(out.stride(), shape, strict=True)):
        if size > 1 and stride <= reach and out.numel():
            raise ValueError(f"{name} has strides {list(out.stride())}, under which its elements may overlap")
        reach += (size - 1) * stride
