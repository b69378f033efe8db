"""DeepEP's normal mode in its own layout. The gates see what DeepEP returns, and the adapter computes nothing."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from epgate.subjects.adapters.deepep.base import DeepEPSubject
from epgate.subjects.adapters.deepep.link import Arrival, Link
from epgate.subjects.adapters.deepep.normal import Combined
from epgate.subjects.declaration import TOKEN_ROWS
from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch, check_handle


@dataclass(frozen=True)
class Handle:
    owner: "TokenRows"
    native: Any
    rows: int


class TokenRows(DeepEPSubject):
    reduction = "rank_partials"
    features = (*DeepEPSubject.features, TOKEN_ROWS)

    def __init__(
        self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device | str, overlap: str = "none"
    ) -> None:
        super().__init__(group, geometry, device, overlap)
        self.link = Link(self.package, self.group, asynchronous=overlap == "event")

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Handle]:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        self.link.check(expert_ids, self.geometry.experts)
        arrival = self.link.dispatch(x, expert_ids, self.geometry.experts, weights)
        rows, row_weights = _Dispatched.apply(x, weights, self.link, arrival)  # type: ignore[no-untyped-call]
        return rows, arrival.local_ids, row_weights, Handle(self, arrival.handle, len(rows))

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        check_handle(handle, Handle, self)
        require("rows", rows, torch.bfloat16, (handle.rows, self.geometry.hidden), self.device)
        return cast(Tensor, Combined.apply(rows, self.link, handle.native))  # type: ignore[no-untyped-call]


class _Dispatched(torch.autograd.Function):
    """Makes what has arrived a function of x and the weights. The way back is a combine."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, link: Link, arrival: Arrival) -> tuple[Tensor, Tensor | None]:
        ctx.link, ctx.handle = link, arrival.handle
        return arrival.rows, arrival.weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, row_grads: Tensor, weight_grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.link.combine(row_grads, ctx.handle, weight_grads), None, None
