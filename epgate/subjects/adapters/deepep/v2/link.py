"""V2's calls, behind the methods of V1's `Link`. Nothing here is differentiable."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects import lifetime
from epgate.subjects.adapters.deepep import limits
from epgate.subjects.adapters.deepep.library import dense, dense_ids, unfilled
from epgate.subjects.adapters.deepep.link import Arrival
from epgate.subjects.adapters.deepep.v2.library import buffer_class
from epgate.subjects.protocols import round_up

COMBINE_COLUMNS = 256  # a combine's rows are a multiple of this


@dataclass(frozen=True)
class Mode:
    """What a subject asks of V2 in every call."""

    sms: int
    deterministic: bool = False
    cpu_sync: bool = True
    asynchronous: bool = False
    multiple_reduction: bool = True


@dataclass(frozen=True)
class Shape:
    """One way of calling dispatch and combine. V2 compiles kernels for each."""

    capacity: int  # tokens from one rank
    experts: int
    top_k: int
    row_bytes: int  # in dispatch
    scale_words: int = 0
    columns: int = 0  # in combine; 0 if it is never called
    expand: bool = False
    alignment: int = 1
    repeated: bool = False  # a backward pass dispatches with the handle

    def options(self, mode: Mode) -> dict[str, Any]:
        """The keywords of dispatch, with or without a handle."""
        return {
            "num_experts": self.experts,
            "num_max_tokens_per_rank": self.capacity,
            "expert_alignment": self.alignment,
            "do_expand": self.expand,
            "do_zero_padding": self.alignment > 1,
            "num_sms": mode.sms,
        }

    def buffer_bytes(self, package: Any, group: dist.ProcessGroup, mode: Mode, one_domain: bool) -> int:
        def hint(tokens: int, hidden: int) -> int:
            flags = {"allow_hybrid_mode": False, "allow_multiple_reduction": mode.multiple_reduction}
            return int(buffer_class(package).get_buffer_size_hint(group, tokens, hidden, self.top_k, **flags))

        # DeepEP's hint is for BF16 rows that are as wide in both directions, with room for every rank's in dispatch.
        hidden = round_up(self.row_bytes + 4 * self.scale_words, 32) // 2
        if self.top_k == 1 and one_domain and self.columns > hidden:
            return max(hint(self.capacity, hidden), hint(-(-self.capacity // group.size()), self.columns))
        return hint(self.capacity, max(hidden, self.columns))


def new_buffer(package: Any, group: dist.ProcessGroup, size: int, mode: Mode, **more: Any) -> lifetime.Owned[Any]:
    """Collective. Hybrid mode is off, since its sums depend on the size of the machine's NVLink domain."""
    return lifetime.own(
        lambda: buffer_class(package)(
            group,
            num_bytes=size,
            deterministic=mode.deterministic,
            allow_hybrid_mode=False,
            allow_multiple_reduction=mode.multiple_reduction,
            explicitly_destroy=True,
            **more,
        ),
        lambda buffer: buffer.destroy(),
    )


def is_one_domain(package: Any, group: dist.ProcessGroup) -> bool:
    """Whether every rank reaches every other's memory. Between domains a combine also needs room for what it sends."""
    hint = buffer_class(package).get_buffer_size_hint
    flags = {"allow_hybrid_mode": False, "allow_multiple_reduction": False}
    # With 32 slots and no sums on the way, one domain holds 32 rows a token or one for each rank, and no more.
    return bool(hint(group, 256, 4096, 32, **flags) < 256 * 8192 * max(32, group.size()) * 1.5)


_HELD: dict[tuple[dist.ProcessGroup, bool, bool], lifetime.Owned[Any]] = {}


class Link:
    """Links of one group share a buffer, which is replaced when one outgrows it. A handle holds no part of it."""

    def __init__(self, package: Any, group: dist.ProcessGroup, mode: Mode, shape: Shape) -> None:
        self.package, self.group, self.mode, self.shape = package, group, mode, shape
        self.world = group.size()
        self._size = shape.buffer_bytes(package, group, mode, is_one_domain(package, group))
        _ = self.buffer  # made now, where every rank takes part

    @property
    def buffer(self) -> Any:
        key = self.group, self.mode.deterministic, self.mode.multiple_reduction
        held = _HELD.get(key)
        if held and not held.released and held.value.num_bytes < self._size:
            held.release()
        if held is None or held.released:
            held = _HELD[key] = new_buffer(self.package, self.group, self._size, self.mode)
        return held.value

    def check(self, expert_ids: Tensor, experts: int) -> None:
        limits.check_distinct(expert_ids)

    def dispatch(
        self, rows: Tensor, ids: Tensor, experts: int, weights: Tensor | None = None, scales: Tensor | None = None
    ) -> Arrival:
        """Expanded rows come one for each route, by expert, with no ids. `counts` never include padding."""
        payload = dense(rows) if scales is None else (dense(rows), scales.detach())
        arrived, local_ids, weights, handle = self._call(
            "dispatch",
            payload,
            topk_idx=dense_ids(self.package, ids.clone()),  # later releases keep this very tensor in the handle
            topk_weights=None if weights is None else dense(weights),
            do_cpu_sync=self.mode.cpu_sync,
            **{**self.shape.options(self.mode), "num_experts": experts},
        )
        rows, scales = (arrived, None) if scales is None else arrived
        if self.shape.expand:
            return Arrival(rows, scales, None, weights, handle.num_unaligned_recv_tokens_per_expert.tolist(), handle)
        counts = handle.num_recv_tokens_per_expert_list
        if not self.mode.cpu_sync:  # there is room for the worst case, and only the device knows how much is used
            unused = torch.arange(len(rows), device=rows.device) >= handle.psum_num_recv_tokens_per_scaleup_rank[-1]
            local_ids = local_ids.masked_fill(unused[:, None], -1)
            ends = handle.psum_num_recv_tokens_per_expert
            counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
        return Arrival(rows, scales, local_ids.long(), weights, counts, handle)

    def repeat(self, rows: Tensor, handle: Any) -> Tensor:
        """Send other rows the way that an earlier dispatch went."""
        arrived: Tensor = self._call("dispatch", dense(rows), handle=handle, **self.shape.options(self.mode))[0]
        return arrived

    def combine(self, rows: Tensor, handle: Any, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Add up the BF16 rows on each token's own rank, and put the FP32 `weights` back in their slots."""
        out, back = self._call("combine", dense(rows), handle, topk_weights=None if weights is None else dense(weights))
        return out, back

    def _call(self, name: str, *args: Any, **options: Any) -> list[Any]:
        """The arguments must be complete: work that is queued after the event is captured is not waited for."""
        buffer = self.buffer
        if self.mode.asynchronous:
            options.update(
                previous_event=buffer.capture(), async_with_compute_stream=True, allocate_on_comm_stream=True
            )
        with unfilled():
            *results, event = getattr(buffer, name)(*args, **options)
        if self.mode.asynchronous:
            event.current_stream_wait()
        return list(results)
