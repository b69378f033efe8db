"""The canonical combine, `canonical_v1`. These programs are frozen: a change to any of them needs a new name.

Every operation rounds to nearest, ties to even, and keeps subnormals. A slot is active if its row is not -1.

Forward, for each token t and column h:

    acc = +0 in FP32
    for k in 0..K-1, if slot (t, k) is active:  acc = fma(rows[slot_to_row[t, k], h], weights[t, k], acc)
    out[t, h] = bf16(acc)

Row gradient: bf16(fp32(grad[t, h] * weights[t, k])) for the row of an active slot; +0 for a row that no slot claims.

Weight gradient of an active slot, a pairwise tree over the columns in FP32; +0 for an inactive slot:

    p[h] = fp32(grad[t, h] * rows[slot_to_row[t, k], h])     each product rounded, never fused with an addition
    pad p with +0 to a power of two
    while p has more than one entry:  p[i] = p[2i] + p[2i + 1]
    weight_grad[t, k] = p[0] + (+0)                          so a zero is +0, however much was padded

The tree is the same for any power-of-two tile, so a kernel may be retuned without changing a bit.
Unclaimed rows and the weights of inactive slots never enter the arithmetic. Every NaN in a result is the one
that CUDA produces: 0x7fff in BF16, 0x7fffffff in FP32.
"""

from functools import cache
from importlib import import_module
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from epgate.subjects.kernels import combine_cpu
from epgate.subjects.kernels.arguments import require


def canonical_combine_v1(rows: Tensor, slot_to_row: Tensor, weights: Tensor, *, admitted: bool = False) -> Tensor:
    """BF16 rows [N,H], int64 slot_to_row [T,K] with -1, FP32 weights [T,K] -> BF16 [T,H]. Differentiable.

    A row that is out of range or serves two slots is refused, which costs one host synchronisation on CUDA.
    `admitted=True` skips those two checks, for a map that `admit_delivery` has just accepted. The call then never
    waits for the device, and can be captured in a CUDA graph.
    """
    require("rows", rows, torch.bfloat16, ("N", "H"))
    device = rows.device
    require("slot_to_row", slot_to_row, torch.int64, ("T", "K"), device)
    require("weights", weights, torch.float32, slot_to_row.shape, device)
    if not admitted:
        _check_map(slot_to_row, rows.shape[0])
    if (rows.requires_grad or weights.requires_grad) and torch.is_grad_enabled():
        return cast(Tensor, _Combine.apply(rows, slot_to_row, weights))  # type: ignore[no-untyped-call]
    return _kernels(rows.is_cuda).forward(rows, slot_to_row, weights)


class _Kernels(Protocol):
    def forward(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor: ...

    def backward(
        self, grad: Tensor, rows: Tensor | None, slot_to_row: Tensor, weights: Tensor | None, row_count: int
    ) -> tuple[Tensor | None, Tensor | None]:
        """The row gradient if `weights` is given, and the weight gradient if `rows` is."""

    def map_fault(self, slot_to_row: Tensor, row_count: int) -> str | None: ...


@cache
def _kernels(cuda: bool) -> _Kernels:
    # Triton comes with CUDA builds of torch only.
    return cast(_Kernels, import_module("epgate.subjects.kernels.combine_triton") if cuda else combine_cpu)


def sum_slots(rows: Tensor, slot_to_row: Tensor) -> Tensor:
    """The input gradient: a token's row gradients added in FP32, in slot order from +0, and rounded once."""
    ones = torch.ones(slot_to_row.shape, dtype=torch.float32, device=rows.device)
    return canonical_combine_v1(rows, slot_to_row, ones, admitted=True)


def _check_map(slot_to_row: Tensor, row_count: int) -> None:
    if slot_to_row.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("slot_to_row cannot be checked inside a CUDA graph: admit it first and pass admitted=True")
    if fault := _kernels(slot_to_row.is_cuda).map_fault(slot_to_row, row_count):
        raise ValueError(f"slot_to_row: {fault}")


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        for_rows, _, for_weights = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_weights else None, slot_to_row, weights if for_rows else None)
        ctx.row_count = rows.shape[0]
        return _kernels(rows.is_cuda).forward(rows, slot_to_row, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        rows, slot_to_row, weights = ctx.saved_tensors
        row_grad, weight_grad = _kernels(grad.is_cuda).backward(grad, rows, slot_to_row, weights, ctx.row_count)
        return row_grad, None, weight_grad
