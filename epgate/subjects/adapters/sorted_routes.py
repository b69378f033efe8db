"""Routes in the order that a grouped GEMM wants."""

import torch
from torch import Tensor


class SortedRoutes:
    """The active routes, by expert."""

    def __init__(self, expert_ids: Tensor, experts: int) -> None:
        ids = expert_ids.flatten()
        self._routes = ids.argsort(stable=True)[int((ids < 0).sum()) :]
        self.tokens, self.experts = self._routes // expert_ids.shape[1], ids[self._routes]
        self.counts = torch.bincount(self.experts, minlength=experts)

    def places(self, room: Tensor) -> Tensor:
        """Each route's row, where expert e has `room[e]` rows."""
        spare = room - self.counts
        return torch.arange(len(self.experts), device=room.device) + (spare.cumsum(0) - spare)[self.experts]

    def summed(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """The routes' unweighted outputs -> [T,H], by the reduction `fp32_products`."""
        by_slot = weights.new_zeros(weights.numel(), outputs.shape[1])
        by_slot[self._routes] = outputs.float() * weights.flatten()[self._routes, None]
        return sum(by_slot.unflatten(0, weights.shape).unbind(1), weights.new_zeros(())).bfloat16()
