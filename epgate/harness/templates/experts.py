"""SwiGLU experts in one process. Replace the end of `forward` with a call to yours."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu


def require(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, required {dtype} {list(shape)}")


def expert(rows: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
    gate, up = linear(rows.float(), w_gate_up.float()).chunk(2, dim=1)
    return linear(silu(gate) * up, w_down.float()).bfloat16()


class MyExperts:
    kind = "experts"
    reduction = "fp32_products"  # how it sums a token's slots; outputs are held to that, bit for bit
    limits = {"batch_invariant": False}  # torch picks a GEMM kernel by the number of rows

    def __init__(self, geometry: Any, device: torch.device) -> None:
        self.geometry = geometry

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        """[T,H], [T,K] with -1 on an inactive slot, [T,K], [E,2I,H] with the gate first, [E,H,I] -> [T,H]."""
        size = self.geometry
        require("x", x, (len(x), size.hidden), torch.bfloat16)
        require("expert_ids", expert_ids, (len(x), size.top_k), torch.int64)
        require("weights", weights, (len(x), size.top_k), torch.float32)
        require("w_gate_up", w_gate_up, (size.experts, 2 * size.intermediate, size.hidden), torch.bfloat16)
        require("w_down", w_down, (size.experts, size.hidden, size.intermediate), torch.bfloat16)
        if ((expert_ids < -1) | (expert_ids >= size.experts)).any():
            raise ValueError(f"expert_ids must be from -1 to {size.experts - 1}")

        ids, routes = expert_ids.flatten().sort(stable=True)
        ids, routes = ids[ids >= 0], routes[ids >= 0]
        groups = x[routes // size.top_k].split(ids.bincount(minlength=size.experts).tolist())
        # Idle experts run too, so that an empty batch still reaches every gradient.
        outputs = torch.cat(list(map(expert, groups, w_gate_up.unbind(), w_down.unbind())))
        products = outputs.float() * weights.flatten()[routes, None]
        by_slot = products.new_zeros(expert_ids.numel(), size.hidden).index_copy(0, routes, products)
        total = products.new_zeros(x.shape)
        for term in by_slot.view(*expert_ids.shape, size.hidden).unbind(1):
            total = total + term
        return total.bfloat16()
