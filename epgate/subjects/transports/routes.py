"""Sends each route's row to a rank and brings the result back. It moves bytes; the canonical combine does the sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from epgate.subjects.kernels.arguments import require, require_even_share
from epgate.subjects.kernels.combine import canonical_combine_v1, sum_slots
from epgate.subjects.kernels.delivery import EXPERT, admit_delivery
from epgate.subjects.protocols import REFUSALS, Geometry
from epgate.subjects.transports.peers import Peers


def check_dispatch(geometry: Geometry, device: torch.device, x: Tensor, expert_ids: Tensor, weights: Tensor) -> None:
    """Refuse, on this rank alone, what no transport takes. `device` is as tensors report it (`Peers.device`)."""
    require("x", x, torch.bfloat16, ("T", geometry.hidden), device)
    require("expert_ids", expert_ids, torch.int64, (x.shape[0], geometry.top_k), device)
    require("weights", weights, torch.float32, expert_ids.shape, device)
    if x.shape[0] > geometry.max_tokens:
        raise ValueError(f"x has {x.shape[0]} tokens, more than max_tokens={geometry.max_tokens}")
    outside = (expert_ids < -1) | (expert_ids >= geometry.experts)
    if outside.any():
        token, slot = outside.nonzero()[0].tolist()
        raise ValueError(
            f"expert_ids has {int(expert_ids[token, slot])} at token {token}, slot {slot}, "
            f"required -1 or 0 to {geometry.experts - 1}"
        )


def check_handle(handle: Any, kind: type, owner: object) -> None:
    """Refuse all but a handle of this class that `owner` made."""
    if not isinstance(handle, kind):
        raise TypeError(f"handle is {type(handle).__name__}, required what dispatch returned")
    if cast(Any, handle).owner is not owner:
        raise ValueError("handle comes from another instance's dispatch")


def admit_together(
    peers: Peers, labels: Tensor, slot_to_row: Tensor, expert_ids: Tensor, sent: list[int], received: list[int]
) -> None:
    """Delivery admission on every rank; a breach on one raises on all."""
    problem = None
    try:
        there, back = torch.tensor(sent, device="cpu"), torch.tensor(received, device="cpu")
        admit_delivery(labels, slot_to_row, expert_ids, peers.rank, there, back)
    except REFUSALS as error:
        problem = error
    peers.agree("delivery admission", problem)


def take_rows(tensor: Tensor, index: Tensor) -> Tensor:
    # As plain integers, because few operators take FP8 or the wider unsigned types.
    plain = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(tensor.element_size(), tensor.dtype)
    return tensor.detach().view(plain).index_select(0, index).view(tensor.dtype)


@dataclass(frozen=True)
class Handle:
    """One dispatch. It shares no memory with the caller's tensors, and any number may be in flight."""

    owner: "RouteMover"
    serial: int
    sent: list[int]  # rows to each rank
    arrived: list[int]  # rows from each rank
    labels: Tensor  # int32 [N,4], as they arrived here
    slot_to_row: Tensor  # [T,K], into the rows as sent, which is also how they return
    expert_ids: Tensor
    weights: Tensor
    link: Tensor | None  # an empty output of the dispatch's autograd node


@dataclass(frozen=True)
class Dispatched:
    rows: Tensor  # [N,H], by source rank, then token, then slot
    row_experts: Tensor  # int64 [N]
    extras: list[Tensor]  # [N,...] each
    handle: Handle


class RouteMover:
    def __init__(self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device | str) -> None:
        self.peers = Peers(group, device)
        self.geometry = geometry
        require_even_share(geometry.experts, self.peers.world)
        self._serial = 0

    def dispatch(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        *,
        destinations: Tensor | None = None,
        extras: Sequence[Tensor] = (),
        problem: Exception | None = None,
    ) -> Dispatched:
        """Send one copy of a token's row for each of its active slots. If one rank refuses, all raise.

        destinations: int64 [T,K], the rank for each active slot; by default its expert's home.
        extras: [T,...] of any dtype, copied beside the token's row. They carry no gradient.
        problem: a refusal of the caller's own, to be raised on every rank.
        """
        peers, geometry = self.peers, self.geometry
        terms, sent, differentiable = "", None, False
        if problem is None:
            try:
                check_dispatch(geometry, peers.device, x, expert_ids, weights)
                terms = self._terms(x, extras)
                order, slot_to_row, sent = self._lay_out(expert_ids, destinations)
                differentiable = x.requires_grad and torch.is_grad_enabled()
            except REFUSALS as error:
                problem = error
        agreed = peers.agree(terms, problem, sent, differentiable)
        sent = cast(list[int], sent)
        self._serial += 1

        rows, labels, *moved = self._carry(x, expert_ids, order, sent, agreed.counts, extras)
        link = None
        if agreed.flagged:
            # Backward is collective, so a rank whose own x needs no gradient still takes part.
            source = x if x.requires_grad else _leaf(peers.device)
            rows, link = _Sent.apply(source, [rows], slot_to_row, peers, sent, agreed.counts)  # type: ignore[no-untyped-call]
        handle = Handle(
            self, self._serial, sent, agreed.counts, labels, slot_to_row, expert_ids.clone(), weights.clone(), link
        )
        return Dispatched(rows, labels[:, EXPERT].long(), moved, handle)

    def combine(self, rows: Tensor, handle: Handle, *, problem: Exception | None = None) -> Tensor:
        """Return the rows with their labels, admit them, and combine. If one rank refuses, all raise."""
        peers = self.peers
        terms, counts, differentiable = "", None, False
        if problem is None:
            try:
                check_handle(handle, Handle, self)
                require("rows", rows, torch.bfloat16, (sum(handle.arrived), self.geometry.hidden), peers.device)
                terms, counts = f"combine of dispatch {handle.serial}", handle.arrived
                differentiable = rows.requires_grad and torch.is_grad_enabled()
            except REFUSALS as error:
                problem = error
        agreed = peers.agree(terms, problem, counts, differentiable)

        returned, labels = peers.move([rows, handle.labels], handle.arrived, agreed.counts)
        admit_together(peers, labels, handle.slot_to_row, handle.expert_ids, handle.sent, agreed.counts)
        if agreed.flagged:
            # Experts that got no rows often return a tensor with no history. Its peers still wait for this rank in
            # both backward collectives.
            stand_in = handle.link if handle.link is not None else _leaf(peers.device)
            source = rows if rows.requires_grad else stand_in
            returned = _Returned.apply(source, [returned], peers, handle.sent, handle.arrived)  # type: ignore[no-untyped-call]
        return canonical_combine_v1(returned, handle.slot_to_row, handle.weights, admitted=True)

    def _carry(
        self,
        x: Tensor,
        expert_ids: Tensor,
        order: Tensor,
        sent: list[int],
        arrived: list[int],
        extras: Sequence[Tensor],
    ) -> list[Tensor]:
        """The rows, labels and extras of the routes that end here. A subclass may bring them another way."""
        peers, geometry = self.peers, self.geometry
        token, slot = order // geometry.top_k, order % geometry.top_k
        labels = torch.stack([torch.full_like(order, peers.rank), token, slot, expert_ids.take(order)], dim=1).int()
        parts = [x.detach().index_select(0, token), labels, *(take_rows(extra, token) for extra in extras)]
        return peers.move(parts, sent, arrived)

    def _terms(self, x: Tensor, extras: Sequence[Tensor]) -> str:
        """What the ranks must share for their bytes to line up."""
        geometry = self.geometry
        terms = f"dispatch with hidden={geometry.hidden}, experts={geometry.experts}"
        for number, extra in enumerate(extras):
            if not isinstance(extra, Tensor):
                raise TypeError(f"extras[{number}] is {type(extra).__name__}, required a tensor")
            require(f"extras[{number}]", extra, extra.dtype, (x.shape[0], *extra.shape[1:]), self.peers.device)
            terms += f", {extra.dtype} {list(extra.shape[1:])}"
        return terms

    def _lay_out(self, expert_ids: Tensor, destinations: Tensor | None) -> tuple[Tensor, Tensor, list[int]]:
        """The flat slots in sending order, each slot's place in that order, and the count for each rank."""
        world, inactive = self.peers.world, expert_ids < 0
        if destinations is None:
            destinations = expert_ids // (self.geometry.experts // world)
        else:
            require("destinations", destinations, torch.int64, expert_ids.shape, self.peers.device)
            if (((destinations < 0) | (destinations >= world)) & ~inactive).any():
                raise ValueError(f"destinations names a rank outside 0 to {world - 1} for an active slot")
        keys = destinations.masked_fill(inactive, world).flatten()
        sent = keys.bincount(minlength=world + 1).tolist()[:world]
        order = keys.argsort(stable=True)[: sum(sent)]
        slot_to_row = torch.full_like(keys, -1).index_copy_(0, order, torch.arange(len(order), device=keys.device))
        return order, slot_to_row.view(expert_ids.shape), sent


def _leaf(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.bfloat16, device=device, requires_grad=True)


class _Sent(torch.autograd.Function):
    """Makes rows that have already moved a function of x. They come in a list, so that autograd sees no alias."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, moved: list[Tensor], slot_to_row: Tensor, peers: Peers, sent: list[int], arrived: list[int]
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(slot_to_row)
        ctx.way_back, ctx.is_stand_in = (peers, arrived, sent), x.dim() == 1
        return moved[0], x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Unpacked first: under checkpointing this reruns the forward's collectives, as the peers may already have.
        (slot_to_row,) = ctx.saved_tensors
        peers, send, receive = ctx.way_back
        (returned,) = peers.move([grad], send, receive)
        return None if ctx.is_stand_in else sum_slots(returned, slot_to_row), None, None, None, None, None


class _Returned(torch.autograd.Function):
    """Makes the returned rows a function of the experts' outputs."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, moved: list[Tensor], peers: Peers, sent: list[int], arrived: list[int]
    ) -> Tensor:
        ctx.way_back, ctx.is_stand_in = (peers, sent, arrived), rows.dim() == 1
        return moved[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        peers, send, receive = ctx.way_back
        (moved,) = peers.move([grad], send, receive)
        return moved.new_empty(0) if ctx.is_stand_in else moved, None, None, None, None
