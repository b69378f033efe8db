"""V2 as trainers and servers use it: the expert's rank applies the weights, and DeepEP adds the results."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from epgate.subjects.adapters.deepep import fp8, saving
from epgate.subjects.adapters.deepep.link import Arrival
from epgate.subjects.adapters.deepep.normal import Combined, OneRowARank
from epgate.subjects.adapters.deepep.v2.base import LIMITS, SMS, V2Subject, capacity_of, require_options
from epgate.subjects.adapters.deepep.v2.link import COMBINE_COLUMNS, Link, Mode, Shape
from epgate.subjects.kernels.arguments import require
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.protocols import Geometry, round_up
from epgate.subjects.transports.routes import check_dispatch, check_handle

_BF16: dict[str, Any] = {**LIMITS, "width_multiple": COMBINE_COLUMNS}
_FORWARD: dict[str, Any] = {**_BF16, "backward": False}
_CHANNELS_A_SCALE_WORD = {"fp8": fp8.GROUP, "fp8_ue8m0": 4 * fp8.GROUP}


class _Native(V2Subject):
    limits = _BF16
    wire = "bf16"
    expand = False
    multiple_reduction = True

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        geometry: Geometry,
        device: torch.device | str,
        overlap: str = "none",
        deterministic: bool = False,
        cpu_sync: bool = True,
        alignment: int = 1,
        sms: int = SMS,
    ) -> None:
        super().__init__(group, geometry, device, overlap)
        options = {"deterministic": deterministic, "cpu_sync": cpu_sync, "alignment": alignment, "sms": sms}
        mode, (shape,) = self.calls(geometry, self.world, True, overlap=overlap, **options)
        self.link = Link(self.package, self.group, mode, shape)

    @classmethod
    def calls(cls, geometry: Geometry, world: int, one_domain: bool, **options: Any) -> tuple[Mode, list[Shape]]:
        flags = {"deterministic": options.get("deterministic", False), "cpu_sync": options.get("cpu_sync", True)}
        alignment, sms, hidden = options.get("alignment", 1), options.get("sms", SMS), geometry.hidden
        require_options(flags, {"alignment": alignment, "sms": sms})
        if alignment > 1 and not cls.expand:
            raise ValueError("alignment adds rows only in the expanded layout")
        asynchronous = options.get("overlap") == "event"
        shape = Shape(
            capacity_of(geometry),
            geometry.experts,
            geometry.top_k,
            row_bytes=2 * hidden if cls.wire == "bf16" else hidden,
            scale_words=0 if cls.wire == "bf16" else hidden // _CHANNELS_A_SCALE_WORD[cls.wire],
            columns=hidden,
            expand=cls.expand,
            alignment=alignment,
            repeated=cls.limits.get("backward", True),
        )
        return Mode(sms, **flags, asynchronous=asynchronous, multiple_reduction=cls.multiple_reduction), [shape]


class V2(_Native, OneRowARank):
    reduction = "rank_partials_v2"
    link: Link


class V2FP8(V2):
    wire = "fp8"
    limits = _FORWARD


class V2UE8M0(V2):
    wire = "fp8_ue8m0"
    limits = {**_FORWARD, "width_multiple": 512}


@dataclass(frozen=True)
class Handle:
    owner: "Expanded"
    native: Any
    real: Tensor  # [N,1], each row's own number, or -1 on padding
    weights: Tensor  # [N]


class Expanded(_Native):
    """DeepEP delivers one row for each route, grouped by expert, and adds the weighted rows of each rank itself."""

    reduction = "rounded_partials_v2"
    expand = True

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Any, Tensor, Handle]:
        """The rows are DeepEP's own. Each expert's are padded to the `alignment`. On an FP8 wire: (data, scales)."""
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        self.link.check(expert_ids, self.geometry.experts)
        data, scales = (x, None) if self.wire == "bf16" else fp8.quantise(x, self.wire)
        arrival = self.link.dispatch(data, expert_ids, self.geometry.experts, weights, scales)
        experts = self._row_experts(arrival)
        used = len(experts)  # without a CPU sync there is room for the worst case
        rows: Any
        if arrival.scales is None:
            rows, arrived_weights = _Dispatched.apply(x, weights, self.link, arrival, used)  # type: ignore[no-untyped-call]
        else:
            rows, arrived_weights = (arrival.rows[:used], arrival.scales[:used]), cast(Tensor, arrival.weights)[:used]
        real = torch.arange(used, device=self.device).masked_fill(experts < 0, -1)[:, None]
        return rows, experts, Handle(self, arrival.handle, real, arrived_weights)

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        check_handle(handle, Handle, self)
        require("rows", rows, torch.bfloat16, (len(handle.real), self.geometry.hidden), self.device)
        weights = handle.weights[:, None]
        # The canonical kernel gives the gradients with no FP32 copy of the rows. But its sum from +0 loses a -0.
        weighted = canonical_combine_v1(rows, handle.real, weights, admitted=True)
        torch.mul(rows.detach(), weights.detach(), out=weighted.detach())
        return cast(Tensor, Combined.apply(weighted, self.link, handle.native))  # type: ignore[no-untyped-call]

    def _row_experts(self, arrival: Arrival) -> Tensor:
        """A grouped GEMM takes its boundaries from DeepEP's prefix sums, so those must agree with its counts."""
        counts = torch.tensor(arrival.counts)
        padded = torch.tensor([round_up(count, self.link.shape.alignment) for count in arrival.counts])
        ends = arrival.handle.psum_num_recv_tokens_per_expert.tolist()
        if ends != (padded.cumsum(0) - padded + counts).tolist():
            raise RuntimeError(f"DeepEP counted {arrival.counts} rows for each expert, but they end at {ends}")
        experts = torch.arange(self.local_experts) + self.rank * self.local_experts
        labels = torch.stack([experts, torch.full_like(experts, -1)], dim=1).flatten()
        return labels.repeat_interleave(torch.stack([counts, padded - counts], dim=1).flatten()).to(self.device)


class ExpandedFP8(Expanded):
    wire = "fp8"
    limits = _FORWARD


class SingleReduction(Expanded):
    """Every weighted row goes home, to be rounded once there. V2 traps if weights go too, so there is no backward."""

    reduction = "rounded_products_v2"
    limits = _FORWARD
    multiple_reduction = False


class _Dispatched(torch.autograd.Function):
    """Makes what has arrived a function of x and the weights. The way back is a combine."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, link: Link, arrival: Arrival, used: int) -> tuple[Tensor, Tensor]:
        ctx.link = link
        saving.save(ctx, arrival.handle)
        return arrival.rows[:used].detach(), cast(Tensor, arrival.weights)[:used].detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, row_grads: Tensor, weight_grads: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.link.combine(row_grads, saving.restore(ctx)[0], weight_grads), None, None, None
