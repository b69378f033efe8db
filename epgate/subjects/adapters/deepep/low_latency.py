"""DeepEP's low-latency mode. Its own combine is the canonical program, unless LogFMT is on."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.deepep import buffers
from epgate.subjects.adapters.deepep.base import DeepEPSubject
from epgate.subjects.adapters.deepep.build import Installed
from epgate.subjects.adapters.deepep.library import dense, dense_ids, unfilled
from epgate.subjects.adapters.deepep.limits import LOW_LATENCY, check_distinct
from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import Geometry, round_up
from epgate.subjects.transports.routes import check_dispatch, check_handle, take_rows


@dataclass(frozen=True)
class Handle:
    owner: "LowLatency"
    native: Any
    places: Tensor  # [N], each row's place in DeepEP's flattened [local experts, ranks * capacity]
    expert_ids: Tensor
    weights: Tensor


def _capacity(geometry: Geometry) -> int:
    """The world's must be a multiple of 4."""
    return max(2, round_up(geometry.max_tokens, 2))


class LowLatency(DeepEPSubject):
    reduction = "canonical_v1"
    wire = "bf16"
    limits = Installed(LOW_LATENCY)
    low_latency = True
    logfmt = False

    def __init__(
        self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device | str, overlap: str = "none"
    ) -> None:
        super().__init__(group, geometry, device, overlap)
        self.capacity = _capacity(geometry)
        depth, needed = int(os.environ.get("NVSHMEM_QP_DEPTH", 1024)), 2 * (self.capacity + 1)
        if depth < needed:
            raise ValueError(f"NVSHMEM_QP_DEPTH is {depth}; {self.capacity} tokens a rank need {needed}")
        _ = self.buffer  # made now, where every rank takes part

    @classmethod
    def prepare_for(
        cls, group: dist.ProcessGroup, geometries: Iterable[Geometry], device: torch.device, **options: Any
    ) -> None:
        """A buffer that grows must start NVSHMEM again, which now and then fails. So the first is large enough."""
        for geometry in geometries:
            buffers.reserve(cls.load(), group, _capacity(geometry), geometry.hidden, geometry.experts)

    @property
    def buffer(self) -> Any:
        geometry = self.geometry
        return buffers.low_latency(self.package, self.group, self.capacity, geometry.hidden, geometry.experts)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Any, Tensor, Handle]:
        """Rows come grouped by expert, in an order that changes from call to call. On an FP8 wire: (data, scales)."""
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        check_distinct(expert_ids)
        ids = dense_ids(self.package, expert_ids.clone())
        packed, counts, native = self._call(
            "low_latency_dispatch",
            dense(x),
            ids,
            self.capacity,
            self.geometry.experts,
            use_fp8=self.wire != "bf16",
            round_scale=self.wire in ("fp8_pow2", "fp8_ue8m0"),
            use_ue8m0=self.wire == "fp8_ue8m0",
        )
        room = self.world * self.capacity
        expert, at = (torch.arange(room, device=self.device) < counts[:, None]).nonzero(as_tuple=True)
        places = expert * room + at
        rows: Any
        if self.wire == "bf16":
            rows = packed.flatten(0, 1).index_select(0, places)
        else:
            rows = take_rows(packed[0].flatten(0, 1), places), packed[1][expert, at]
        handle = Handle(self, native, places, ids, dense(weights.clone()))
        return rows, expert + self.rank * self.local_experts, handle

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        check_handle(handle, Handle, self)
        hidden, room = self.geometry.hidden, self.world * self.capacity
        require("rows", rows, torch.bfloat16, (len(handle.places), hidden), self.device)
        packed = rows.new_empty(self.local_experts, room, hidden)
        packed.view(-1, hidden).index_copy_(0, handle.places, rows.detach())
        out: Tensor = self._call(
            "low_latency_combine", packed, handle.expert_ids, handle.weights, handle.native, use_logfmt=self.logfmt
        )[0]
        return out

    def _call(self, name: str, *args: Any, **options: Any) -> list[Any]:
        method = getattr(self.buffer, name)
        with unfilled():
            *results, event, hook = method(
                *args, **options, async_finish=self.overlap == "event", return_recv_hook=self.overlap == "hook"
            )
        if self.overlap == "event":
            event.current_stream_wait()
        elif self.overlap == "hook":
            hook()
        return list(results)


class LowLatencyFP8(LowLatency):
    wire = "fp8"


class LowLatencyPow2(LowLatency):
    wire = "fp8_pow2"


class LowLatencyUE8M0(LowLatency):
    wire = "fp8_ue8m0"


class LowLatencyLogFMT(LowLatency):
    """Makes the claim `canonical_v1` so that the gates can refute it: LogFMT is lossy wherever all is below 1."""

    logfmt = True
