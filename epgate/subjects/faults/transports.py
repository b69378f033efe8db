"""Transports that differ in legal ways, and the base that the faulty ones change one step of."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.faults import sound
from epgate.subjects.faults.combines import in_turn, products
from epgate.subjects.kernels.arguments import require
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import check_dispatch

Sent = tuple[Tensor, Tensor, Any]


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = receive, send, group
        arrived = rows.new_empty(sum(receive), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), receive, send, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return exchange(grad, *ctx.way_back), None, None, None


def exchange(rows: Tensor, send: list[int], receive: list[int], group: dist.ProcessGroup) -> Tensor:
    moved: Tensor = Exchange.apply(rows, send, receive, group)  # type: ignore[no-untyped-call]
    return moved


class Route:
    """The handle of one dispatch."""

    lost: Tensor  # [T,K], where there is a capacity: the routes that were dropped

    def __init__(self, ids: Tensor, weights: Tensor, homes: Tensor, world: int) -> None:
        self.ids, self.weights, self.homes = ids.clone(), weights.clone(), homes
        keys = homes.masked_fill(ids < 0, world).flatten()
        self.send: list[int] = keys.bincount(minlength=world + 1).tolist()[:world]
        self.receive: list[int] = []
        self.order = keys.argsort(stable=True)[: sum(self.send)]
        places = torch.arange(len(self.order), device=ids.device)
        self.slot_to_row = torch.full_like(keys, -1).index_copy(0, self.order, places).view(ids.shape)


class Transport:
    """Each rank checks only its own input, as most real ones do."""

    kind = "transport"
    reduction = "canonical_v1"
    limits: dict[str, Any] = {}
    features: tuple[str, ...] = ()

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        self.group, self.geometry, self.device = group, geometry, device
        self.rank, self.world = group.rank(), group.size()
        self.calls = 0

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Sent:
        check_dispatch(self.geometry, self.device, x, expert_ids, weights)
        self.calls += 1
        return self.send(x, self.plan(expert_ids, weights))

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        return Route(ids, weights, ids // (self.geometry.experts // self.world), self.world)

    def send(self, x: Tensor, route: Route) -> Sent:
        ones = [1] * self.world
        route.receive = exchange(torch.tensor(route.send, device=self.device), ones, ones, self.group).tolist()
        rows = exchange(x[route.order // self.geometry.top_k], route.send, route.receive, self.group)
        return rows, exchange(route.ids.take(route.order), route.send, route.receive, self.group), route

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        require("rows", rows, torch.bfloat16, (sum(handle.receive), self.geometry.hidden))
        return self.sum(exchange(rows, handle.receive, handle.send, self.group), handle)

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        return canonical_combine_v1(rows, route.slot_to_row, route.weights)


@sound
class PaddedAndShuffled(Transport):
    """Hands its rows over in a new order each call, among unwritten padding."""

    features = ("in-flight",)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Sent:
        rows, experts, route = super().dispatch(x, expert_ids, weights)
        total = len(rows) // 16 * 16 + 32
        # Seeded by the routing, so that a recompute lays the rows out as the forward pass did.
        generator = torch.Generator().manual_seed(int(experts.sum()))
        at = torch.randperm(total, generator=generator)[: len(rows)].to(self.device)
        padded = rows.new_empty(total, rows.shape[1]).index_copy(0, at, rows)
        return padded, experts.new_full((total,), -1).index_copy(0, at, experts), (route, at, total)

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        route, at, total = handle
        require("rows", rows, torch.bfloat16, (total, self.geometry.hidden))
        return super().combine(rows[at], route)


@sound
class DealtInTurn(Transport):
    """Keeps expert e on rank e mod R, adds from the last slot, and declares no order."""

    reduction = "any_order"

    @property
    def expert_ranks(self) -> list[int]:
        return [expert % self.world for expert in range(self.geometry.experts)]

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        return Route(ids, weights, ids % self.world, self.world)

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        return in_turn(products(rows, route.slot_to_row, route.weights)[::-1]).bfloat16()


@sound
class PartialSums(Transport):
    """Rounds each rank's partial sum, as DeepEP's normal mode does within a node, and says so."""

    reduction = "rank_partials"
    limits = {"worlds": tuple(range(1, 9))}

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        maps = [route.slot_to_row.masked_fill(route.homes != rank, -1) for rank in range(self.world)]
        return in_turn([canonical_combine_v1(rows, one, route.weights).float() for one in maps]).bfloat16()
