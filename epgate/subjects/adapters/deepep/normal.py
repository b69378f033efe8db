"""DeepEP's normal mode as trainers use it: each rank weights and sums its own experts' rows, and DeepEP adds those."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from epgate.subjects.adapters.deepep import fp8, saving
from epgate.subjects.adapters.deepep.base import DeepEPSubject
from epgate.subjects.adapters.deepep.build import Installed
from epgate.subjects.adapters.deepep.limits import NORMAL
from epgate.subjects.adapters.deepep.link import Arrival, Calls, Link
from epgate.subjects.kernels.arguments import require
from epgate.subjects.kernels.combine import canonical_combine_v1, sum_slots
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch, check_handle, take_rows


@dataclass(frozen=True)
class Handle:
    owner: "OneRowARank"
    native: Any
    routes: int
    slot_to_row: Tensor  # [received tokens, K], into the rows that dispatch returned
    weights: Tensor  # [received tokens, K]


class OneRowARank(DeepEPSubject):
    """A token's row crosses once to each rank, and one partial sum comes back."""

    wire = "bf16"
    link: Calls

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Any, Tensor, Handle]:
        """Rows come grouped by expert, as a grouped GEMM takes them. On an FP8 wire they are (data, scales)."""
        experts = self.geometry.experts
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        self.link.check(expert_ids, experts)
        data, scales = (x, None) if self.wire == "bf16" else fp8.quantise(x, self.wire)
        arrival = self.link.dispatch(data, expert_ids, experts, weights, scales)
        local_ids, arrived_weights = cast(Tensor, arrival.local_ids), cast(Tensor, arrival.weights)

        # Trainers take the expert boundaries from DeepEP's counts and the order from its ids: both must agree.
        keys, order = local_ids.masked_fill(local_ids < 0, self.local_experts).flatten().sort(stable=True)
        routes = sum(arrival.counts)
        counts = keys.bincount(minlength=self.local_experts + 1).tolist()
        if counts != [*arrival.counts, len(keys) - routes]:
            raise RuntimeError(f"DeepEP counted {arrival.counts} rows for each expert, but its ids give {counts[:-1]}")
        order = order[:routes]
        places = torch.arange(routes, device=self.device)
        slot_to_row = torch.full_like(keys, -1).index_copy_(0, order, places).view(local_ids.shape)
        tokens = order // self.geometry.top_k

        rows: Any
        if arrival.scales is None:
            rows, arrived_weights = _Dispatched.apply(x, weights, self.link, arrival, tokens, slot_to_row)  # type: ignore[no-untyped-call]
        else:
            rows = take_rows(arrival.rows, tokens), arrival.scales[tokens]
        handle = Handle(self, arrival.handle, routes, slot_to_row, arrived_weights)
        return rows, keys[:routes] + self.rank * self.local_experts, handle

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        check_handle(handle, Handle, self)
        require("rows", rows, torch.bfloat16, (handle.routes, self.geometry.hidden), self.device)
        partial_sums = canonical_combine_v1(rows, handle.slot_to_row, handle.weights, admitted=True)
        return cast(Tensor, Combined.apply(partial_sums, self.link, handle.native))  # type: ignore[no-untyped-call]


class Normal(OneRowARank):
    reduction = "rank_partials"

    def __init__(
        self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device | str, overlap: str = "none"
    ) -> None:
        super().__init__(group, geometry, device, overlap)
        self.link = Link(self.package, self.group, asynchronous=overlap == "event")


class NormalFP8(Normal):
    wire = "fp8"
    limits = Installed({**NORMAL, "backward": False, "width_multiple": 128})


class NormalUE8M0(Normal):
    wire = "fp8_ue8m0"
    limits = Installed({**NORMAL, "backward": False, "width_multiple": 512, "max_width": 7680})


class _Dispatched(torch.autograd.Function):
    """Makes what has arrived a function of x and the weights. The way back is a combine."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, link: Calls, arrival: Arrival, tokens: Tensor, slot_to_row: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        ctx.link = link
        saving.save(ctx, arrival.handle, slot_to_row)
        return arrival.rows.index_select(0, tokens), arrival.weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, row_grads: Tensor, weight_grads: Tensor) -> tuple[Tensor | None, ...]:
        handle, slot_to_row = saving.restore(ctx)
        return *ctx.link.combine(sum_slots(row_grads, slot_to_row), handle, weight_grads), None, None, None, None


class Combined(torch.autograd.Function):
    """The way back is a dispatch with the same handle."""

    @staticmethod
    def forward(ctx: Any, partial_sums: Tensor, link: Calls, handle: Any) -> Tensor:
        ctx.link, ctx.rows = link, len(partial_sums)
        saving.save(ctx, handle)
        return link.combine(partial_sums, handle)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.link.repeat(grad, saving.restore(ctx)[0])[: ctx.rows], None, None
