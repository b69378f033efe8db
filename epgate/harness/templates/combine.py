"""A combine: the weighted sum of each token's rows. Replace the end of `combine` with a call to yours."""

from typing import Any

import torch
from torch import Tensor


def require(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, required {dtype} {list(shape)}")


class MyCombine:
    kind = "combine"
    reduction = "fp32_products"  # how it sums a token's slots; outputs are held to that, bit for bit

    def __init__(self, geometry: Any, device: torch.device) -> None:
        self.hidden, self.top_k = geometry.hidden, geometry.top_k

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        """[N,H], [T,K] with -1 on an inactive slot, [T,K] -> [T,H]."""
        require("rows", rows, (len(rows), self.hidden), torch.bfloat16)
        require("slot_to_row", slot_to_row, (len(slot_to_row), self.top_k), torch.int64)
        require("weights", weights, (len(slot_to_row), self.top_k), torch.float32)
        if ((slot_to_row < -1) | (slot_to_row >= len(rows))).any():
            raise ValueError(f"slot_to_row must be from -1 to {len(rows) - 1}")

        total = weights.new_zeros(len(weights), self.hidden)
        for row, weight in zip(slot_to_row.T, weights.T, strict=True):
            (token,) = (row >= 0).nonzero(as_tuple=True)
            total = total.index_add(0, token, rows[row[token]].float() * weight[token, None])
        return total.bfloat16()
