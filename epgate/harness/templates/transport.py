"""A whole transport in one file. Replace the bodies of `dispatch` and `combine` with calls to yours."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class AllToAll(torch.autograd.Function):
    """Moves rows between ranks, and their gradients back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = receive, send, group
        arrived = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), receive, send, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, *ctx.way_back), None, None, None


def all_to_all(rows: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
    moved: Tensor = AllToAll.apply(rows, send, receive, group)  # type: ignore[no-untyped-call]
    return moved


def require(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, required {dtype} {list(shape)}")


@dataclass
class Handle:
    routes: Tensor  # token * K + slot, for each row in the order it was sent
    weights: Tensor
    send: list[int]
    receive: list[int]


class MyTransport:
    kind = "transport"
    reduction = "fp32_products"  # how it sums a token's slots; outputs are held to that, bit for bit

    def __init__(self, group: dist.ProcessGroup, geometry: Any, device: torch.device) -> None:
        self.group, self.geometry = group, geometry

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Handle]:
        geometry, world = self.geometry, self.group.size()
        require("x", x, (len(x), geometry.hidden), torch.bfloat16)
        require("expert_ids", expert_ids, (len(x), geometry.top_k), torch.int64)
        require("weights", weights, (len(x), geometry.top_k), torch.float32)
        if ((expert_ids < -1) | (expert_ids >= geometry.experts)).any():
            raise ValueError(f"expert_ids must be from -1 to {geometry.experts - 1}")

        ids, routes = expert_ids.flatten().sort(stable=True)
        ids, routes = ids[ids >= 0], routes[ids >= 0]
        counts = torch.bincount(ids // (geometry.experts // world), minlength=world)
        send, receive = counts.tolist(), all_to_all(counts, [1] * world, [1] * world, self.group).tolist()
        rows = all_to_all(x[routes // geometry.top_k], send, receive, self.group)
        return rows, all_to_all(ids, send, receive, self.group), Handle(routes, weights, send, receive)

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        (tokens, top_k), hidden = handle.weights.shape, self.geometry.hidden
        require("rows", rows, (sum(handle.receive), hidden), torch.bfloat16)
        returned = all_to_all(rows, handle.receive, handle.send, self.group)
        products = returned.float() * handle.weights.flatten()[handle.routes, None]
        by_slot = products.new_zeros(tokens * top_k, hidden).index_copy(0, handle.routes, products)
        total = products.new_zeros(tokens, hidden)
        for term in by_slot.view(tokens, top_k, hidden).unbind(1):
            total = total + term
        return total.bfloat16()
