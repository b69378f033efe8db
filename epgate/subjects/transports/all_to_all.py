"""The reference transport on torch.distributed. The same tokens give the same bytes at every world size."""

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import Handle, RouteMover


class AllToAll:
    """Every rank of `group` makes the same calls, backward included. What one rank refuses, all refuse."""

    kind = "transport"
    reduction = "canonical_v1"
    features: tuple[str, ...] = ("in-flight", "collective-refusal", "canonical-gradients")

    def __init__(self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device | str) -> None:
        self.mover = RouteMover(group, geometry, device)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Handle]:
        """[T,H], [T,K], [T,K] -> rows [N,H] by source rank, token and slot; their global experts [N]; a handle."""
        sent = self.mover.dispatch(x, expert_ids, weights)
        return sent.rows, sent.row_experts, sent.handle

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        """Unweighted expert outputs [N,H], in dispatch's order -> [T,H], weights applied."""
        return self.mover.combine(rows, handle)
