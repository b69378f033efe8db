"""DeepEP's three normal-mode calls, on one node or several. Nothing here is differentiable."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.deepep import buffers, limits
from epgate.subjects.adapters.deepep.library import dense, dense_ids, unfilled
from epgate.subjects.protocols import round_up

_INTERNODE_COLUMNS = 256  # the internode combine traps unless a row is a multiple of 512 bytes


@dataclass(frozen=True)
class Arrival:
    """One row for each token that has an expert here. V1's come by source rank and then token."""

    rows: Tensor
    scales: Tensor | None
    local_ids: Tensor | None  # [N,K], -1 where the expert is not here
    weights: Tensor | None
    counts: list[int]  # routes for each local expert
    handle: Any


class Calls(Protocol):
    """A link of either generation."""

    group: dist.ProcessGroup
    world: int

    def check(self, expert_ids: Tensor, experts: int) -> None: ...

    def dispatch(
        self, rows: Tensor, ids: Tensor, experts: int, weights: Tensor | None = None, scales: Tensor | None = None
    ) -> Arrival: ...

    def repeat(self, rows: Tensor, handle: Any) -> Tensor: ...

    def combine(self, rows: Tensor, handle: Any, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]: ...


class Link:
    def __init__(self, package: Any, group: dist.ProcessGroup, asynchronous: bool = False) -> None:
        self.package, self.group, self.asynchronous = package, group, asynchronous
        self.world = group.size()
        buffers.normal(package, group)

    def check(self, expert_ids: Tensor, experts: int) -> None:
        """Refuse a routing that DeepEP would trap on."""
        limits.check_nodes(expert_ids, experts, self.world)

    def dispatch(
        self, rows: Tensor, ids: Tensor, experts: int, weights: Tensor | None = None, scales: Tensor | None = None
    ) -> Arrival:
        """Send each row once to every rank that `ids` names. The ids travel only if `weights` do.

        scales: FP32 or int32 [T,n], copied untouched beside rows of a one-byte type.
        """
        top_k = 0 if weights is None else ids.shape[1]
        words = 0 if scales is None else scales.shape[1]
        if scales is not None and words % 2 and self.world > limits.RANKS_A_NODE:
            # Between nodes a row's source follows its scales, and is read as 8 aligned bytes.
            arrival = self.dispatch(rows, ids, experts, weights, torch.cat([scales, scales[:, :1]], dim=1))
            return replace(arrival, scales=cast(Tensor, arrival.scales)[:, :words].contiguous())
        limits.check_row(rows.shape[1] * rows.element_size(), words, top_k, self.world)
        ids = dense_ids(self.package, ids)
        payload = dense(rows) if scales is None else (dense(rows), scales.detach())
        top = {} if weights is None else {"topk_idx": ids, "topk_weights": dense(weights)}
        per_rank, per_node, per_expert, in_rank = self._call("get_dispatch_layout", ids, experts)
        arrived, local_ids, weights, counts, handle = self._call(
            "dispatch",
            payload,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            num_tokens_per_expert=per_expert,
            is_token_in_rank=in_rank,
            **top,
        )
        rows, scales = (arrived, None) if scales is None else arrived
        return Arrival(rows, scales, None if local_ids is None else local_ids.long(), weights, counts, handle)

    def repeat(self, rows: Tensor, handle: Any) -> Tensor:
        """Send other rows the way that an earlier dispatch went."""
        arrived: Tensor = self._call("dispatch", dense(rows), handle=handle)[0]
        return arrived

    def combine(self, rows: Tensor, handle: Any, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Add up, on each token's own rank, the BF16 rows and the FP32 `weights` that came from it."""
        hidden = rows.shape[1]
        padding = round_up(hidden, _INTERNODE_COLUMNS) - hidden if self.world > limits.RANKS_A_NODE else 0
        rows = dense(torch.nn.functional.pad(rows, (0, padding)) if padding else rows)
        out, sums = self._call("combine", rows, handle, topk_weights=None if weights is None else dense(weights))
        return out[:, :hidden].contiguous() if padding else out, sums

    def _call(self, name: str, *args: Any, **options: Any) -> list[Any]:
        """The arguments must be complete: work that is queued after the event is captured is not waited for."""
        buffer = buffers.normal(self.package, self.group)
        if self.asynchronous:
            options.update(previous_event=buffer.capture(), async_finish=True, allocate_on_comm_stream=True)
        with unfilled():
            *results, event = getattr(buffer, name)(*args, **options)
        if self.asynchronous:
            event.current_stream_wait()
        return list(results)
