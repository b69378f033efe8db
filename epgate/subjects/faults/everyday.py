"""Transports that promise less than the protocol, or speak DeepEP's layout, and say so."""

import math
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.faults import sound
from epgate.subjects.faults.combines import in_turn
from epgate.subjects.faults.experts_sound import LoopOnRanks
from epgate.subjects.faults.transports import Route, Sent, Transport, exchange
from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch

WORLD = 2
# The sizes past these, and other groups, are for the plain transports to meet.
SMALL: dict[str, Any] = {"max_tokens": 130, "max_width": 600, "max_local_experts": 64, "subgroups": False}
NARROWS = {"fp32_routing_weights": False}
EQUAL = {"unequal_tokens": False}


class Narrowing(Transport):
    """Multiplies in BF16 and adds in BF16 by expert, as transformers' Qwen3 does."""

    reduction = "bf16_by_expert"
    limits = {**SMALL, **NARROWS}

    def narrow(self, weights: Tensor) -> Tensor:
        return weights.bfloat16()

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        ids, order = route.ids.sort(dim=1, stable=True)
        weights = self.narrow(route.weights).gather(1, order).masked_fill(ids < 0, 0.0)
        terms = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])[route.slot_to_row.gather(1, order)]
        return in_turn(list((terms * weights[:, :, None]).bfloat16().unbind(1)))


class EqualTokens(Transport):
    """Learns what it will receive from an all-gather of the ids, whose parts must have one size."""

    limits = {**SMALL, **EQUAL}

    def send(self, x: Tensor, route: Route) -> Sent:
        ones, each = [1] * self.world, [route.ids.numel()] * self.world
        if len(set(exchange(torch.tensor(each, device=self.device), ones, ones, self.group).tolist())) > 1:
            raise ValueError("every rank must have the same number of tokens")
        everyone = exchange(route.ids.flatten().repeat(self.world), each, each, self.group).view(self.world, each[0])
        mine = everyone // (self.geometry.experts // self.world) == self.rank
        route.receive = mine.sum(dim=1).tolist()
        rows = exchange(x[route.order // self.geometry.top_k], route.send, route.receive, self.group)
        return rows, everyone[mine], route


class Dropping(Transport):
    """Keeps each expert's first routes from this rank, up to a capacity."""

    factor = 1.25
    limits = {**SMALL, "capacity": {"per": "sender-expert", "keeps": "first", "factor": factor}}

    def room(self, ids: Tensor) -> int:
        return math.ceil(ids.numel() / self.geometry.experts * self.factor)

    def order(self, ids: Tensor, weights: Tensor) -> Tensor:
        """The flat slots, from the first to keep."""
        return torch.arange(ids.numel(), device=self.device)

    def overflow(self, ids: Tensor, weights: Tensor) -> Tensor:
        order = self.order(ids, weights.detach())
        experts, by_expert = ids.flatten()[order].sort(stable=True)
        places = torch.arange(len(order), device=self.device) - torch.searchsorted(experts, experts)
        late = (places >= self.room(ids)) & (experts >= 0)
        return torch.empty_like(late).index_copy(0, order[by_expert], late).view(ids.shape)

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        lost = self.overflow(ids, weights)
        route = super().plan(ids.masked_fill(lost, -1), weights)
        route.lost = lost
        return route

    def dropped(self, handle: Any) -> Any:
        return handle.lost.sum()


class TokenRows:
    """Sends a token once to each rank that has one of its experts, as DeepEP does."""

    kind = "transport"
    reduction = "rank_partials"
    limits: dict[str, Any] = {**SMALL, "worlds": tuple(range(1, 9))}
    features: tuple[str, ...] = ("token-rows",)

    def __init__(self, group: torch.distributed.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        self.group, self.geometry, self.device = group, geometry, device
        self.world, self.local = group.size(), geometry.experts // group.size()

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        return self.send(x, expert_ids, weights)

    def places(self, ids: Tensor) -> tuple[Tensor, ...]:
        """The rank and the token of each row to send."""
        wanted = ids // self.local == torch.arange(self.world, device=self.device)[:, None, None]
        return wanted.any(dim=2).nonzero(as_tuple=True)

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
        (ranks, tokens), ones = self.places(ids), [1] * self.world
        counts = ranks.bincount(minlength=self.world)
        send, receive = counts.tolist(), exchange(counts, ones, ones, self.group).tolist()
        foreign = ids[tokens] // self.local != ranks[:, None]
        rows = exchange(x[tokens], send, receive, self.group)
        row_ids = exchange((ids[tokens] % self.local).masked_fill(foreign, -1), send, receive, self.group)
        row_weights = exchange(weights[tokens].masked_fill(foreign, 0.0), send, receive, self.group)
        return rows, row_ids, row_weights, {"tokens": tokens, "count": len(x), "send": send, "receive": receive}

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        require("rows", rows, torch.bfloat16, (sum(handle["receive"]), self.geometry.hidden))
        return self.sum(exchange(rows, handle["receive"], handle["send"], self.group), handle)

    def sum(self, rows: Tensor, handle: Any) -> Tensor:
        total = rows.new_zeros(handle["count"], rows.shape[1], dtype=torch.float32)
        for tokens, part in zip(handle["tokens"].split(handle["send"]), rows.split(handle["send"]), strict=True):
            # Not index_add: CUDA's atomic addition flushes subnormals.
            total = total + torch.zeros_like(total).index_copy(0, tokens, part.float())
        return total.bfloat16()


class DroppingHeaviest(Dropping):
    """Keeps the heaviest routes, and of equal ones the last."""

    limits = {**SMALL, "capacity": {"per": "sender-expert", "keeps": "heaviest", "factor": Dropping.factor}}

    def order(self, ids: Tensor, weights: Tensor) -> Tensor:
        return weights.flatten().argsort(stable=True).flip(0)

    def dropped(self, handle: Any) -> Any:
        return handle.lost


@sound
class AllAtOnce(TokenRows):
    """Has DeepEP's layout, narrowed weights, a capacity and equal numbers of tokens, and says so."""

    limits = {**DroppingHeaviest.limits, **TokenRows.limits, **NARROWS, **EQUAL}

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
        lost = DroppingHeaviest(self.group, self.geometry, self.device).overflow(ids, weights.bfloat16())
        rows, row_ids, row_weights, handle = super().send(x, ids.masked_fill(lost, -1), weights.bfloat16())
        return rows, row_ids, row_weights, {**handle, "lost": lost}

    def dropped(self, handle: Any) -> Any:
        return handle["lost"]


class DroppingLayer(LoopOnRanks):
    """Drops routes as `Dropping` does, and takes only equal numbers of tokens."""

    limits = {**Dropping.limits, **EQUAL}

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.lost = Dropping(self.group, self.geometry, self.device).overflow(expert_ids, expert_ids)
        return super().routes(expert_ids.masked_fill(self.lost, -1))

    def dropped(self) -> Tensor:
        return self.lost.sum()
