"""SwiGLU over padded groups: group g computes with weight row g, and knows of no other map.

Sums are in FP32, and a result is rounded to BF16 once. Libraries choose a GEMM's summation order by its shape, so
rows go through in tiles of one fixed height: a row's bytes do not depend on the size of its group.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from epgate.subjects.redundant.buffer import Expert, Rows


def forward(rows: Tensor, cu_seqlens: Sequence[int], weights: Rows, tile: int) -> Tensor:
    out = torch.zeros_like(rows)
    for group, span in _groups(cu_seqlens):
        w_gate_up, w_down = _widened(weights, group)
        gate, up = _tiled(rows[span].float(), w_gate_up.T, tile).chunk(2, dim=1)
        out[span] = _tiled(_sigmoid(gate) * gate * up, w_down.T, tile)
    return out


def backward(
    grad: Tensor, rows: Tensor, cu_seqlens: Sequence[int], weights: Rows, grads: Rows | None, tile: int
) -> Tensor:
    """The rows' gradient. Each group's weight gradient is added into its own row of `grads`."""
    d_rows = torch.zeros_like(rows)
    for group, span in _groups(cu_seqlens):
        w_gate_up, w_down = _widened(weights, group)
        x, d_y = rows[span].float(), grad[span].float()
        gate, up = _tiled(x, w_gate_up.T, tile).chunk(2, dim=1)
        sigmoid, d_act = _sigmoid(gate), _tiled(d_y, w_down, tile)
        silu = sigmoid * gate
        d_gate, d_up = d_act * up * (sigmoid + silu * (1 - sigmoid)), d_act * silu
        d_rows[span] = _tiled(torch.cat([d_gate, d_up], dim=1), w_gate_up, tile)
        if grads is not None:
            into = _row(grads, group)
            into.gate.addmm_(d_gate.T, x)
            into.up.addmm_(d_up.T, x)
            into.down.addmm_(d_y.T, silu * up)
    return d_rows


def _groups(cu_seqlens: Sequence[int]) -> Iterator[tuple[int, slice]]:
    start = 0
    for group, end in enumerate(cu_seqlens):
        if end > start:
            yield group, slice(start, end)
        start = end


def _row(rows: Rows, group: int) -> Expert:
    if (row := rows[group]) is None:
        raise RuntimeError(f"group {group} has tokens, but this rank holds no row {group}")
    return row


def _widened(weights: Rows, group: int) -> tuple[Tensor, Tensor]:
    gate, up, down = _row(weights, group)
    return torch.cat([gate, up]).float(), down.float()


def _sigmoid(gate: Tensor) -> Tensor:
    # In FP32 the CPU's vector loop and its scalar tail can differ in the last bit.
    return gate.double().sigmoid_().float()


def _tiled(rows: Tensor, matrix: Tensor, tile: int) -> Tensor:
    out = rows.new_empty(len(rows), matrix.shape[1])
    for start in range(0, len(out), tile):
        torch.mm(rows[start : start + tile], matrix, out=out[start : start + tile])
    return out
