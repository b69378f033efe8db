"""Transports whose sums or gradients are wrong, or that carry something over from one call to the next."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.combines import in_turn, products
from epgate.subjects.faults.hooks import with_gradient
from epgate.subjects.faults.transports import PartialSums, Route, Sent, Transport


@fault("arithmetic")
class PartialSumsAsCanonical(PartialSums):
    """Rounds each rank's partial sum, and declares canonical_v1."""

    reduction = "canonical_v1"


@fault("arithmetic")
class WeightedTwice(Transport):
    """Applies the routing weights on both sides."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        return super().plan(ids, weights * weights)


@fault("swiglu")
class ReducedTwice(Transport):
    """Reduces over the ranks once too often, so the output grows with the world."""

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        return super().sum(rows, route) * self.world


@fault("gradients")
class StarvedRankLeavesAutograd(Transport):
    """With no rows it returns a tensor with no history, and misses the backward collective."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        return rows if len(rows) else rows.detach(), experts, route


@fault("gradients")
class PartialRouterGradient(Transport):
    """Only slots for the rank's own experts give the routing weights a gradient."""

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        route.weights = route.weights.where(route.homes == self.rank, route.weights.detach())
        return super().sum(rows, route)


@fault("gradients")
class InputGradientAveraged(Transport):
    """Divides the gradient of x by the world size."""

    def send(self, x: Tensor, route: Route) -> Sent:
        return super().send(with_gradient(x, lambda grad: grad / self.world), route)


@fault("gradients")
class InactiveSlotsGetGradient(Transport):
    """Leaves the gradient of an inactive slot's weight unwritten."""

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        if route.weights.requires_grad:
            route.weights.register_hook(lambda grad: grad.where(route.ids >= 0, torch.empty_like(grad)))
        return super().sum(rows, route)


class _InSomeOrder(Transport):
    reduction = "any_order"

    def first_slot(self) -> int:
        raise NotImplementedError

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        terms, first = products(rows, route.slot_to_row, route.weights), self.first_slot() % self.geometry.top_k
        return in_turn(terms[first:] + terms[:first]).bfloat16()


@fault("rerun")
class AddsAsRowsArrive(_InSomeOrder):
    """Adds in another order on each call."""

    def first_slot(self) -> int:
        return self.calls


@fault("invariance")
class StartsAtItsOwnRank(_InSomeOrder):
    """Each rank starts its sum at another slot, as in a ring."""

    def first_slot(self) -> int:
        return self.rank


@fault("world-invariance")
class UndeclaredPartialSums(PartialSums):
    """Rounds on each rank, so its bytes follow the world size, and does not say so."""

    reduction = "any_order"


@fault("sequence")
class PlanCachedByAddress(Transport):
    """Reuses its last plan when the ids have the same address and shape."""

    last: tuple[Tensor, Tensor] | None = None

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        if self.last is None or (self.last[0].data_ptr(), self.last[0].shape) != (ids.data_ptr(), ids.shape):
            self.last = ids, ids.clone()
        return super().plan(self.last[1], weights)


@fault("sequence")
class ReadyFlagWraps(Transport):
    """Counts calls in seven bits, so the 128th takes old rows for ready."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        return rows if self.calls % 128 else rows * 0, experts, route


@fault("delivery")
class InputUsedAsScratch(Transport):
    """Overwrites the caller's x once the rows are sent."""

    def send(self, x: Tensor, route: Route) -> Sent:
        sent = super().send(x, route)
        x.data.zero_()
        return sent


@fault("in-flight")
class OneHandle(Transport):
    """Promises several dispatches in flight, and combines each with the latest weights."""

    features = ("in-flight",)

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        self.latest = weights
        return super().plan(ids, weights)

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        if self.latest.shape == route.weights.shape:
            route.weights = self.latest
        return super().sum(rows, route)


@fault("reopen")
class ClosedForAll(Transport):
    """Shares one buffer among instances, and any one's `close` frees it."""

    buffers: dict[str, bool] = {}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.buffers["allocated"] = True

    def send(self, x: Tensor, route: Route) -> Sent:
        return super().send(x if self.buffers else torch.empty_like(x), route)

    def close(self) -> None:
        self.buffers.clear()


@fault("microbatches")
class RecomputeLaysOutAnew(Transport):
    """Orders its rows another way on every second call, so a recompute does not match its forward pass."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        flip = self.calls % 2 == 0
        return rows.flip(0) if flip else rows, experts.flip(0) if flip else experts, (route, flip)

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        route, flip = handle
        return super().combine(rows.flip(0) if flip else rows, route)


@fault("microbatches")
class BackwardStateInAQueue(Transport):
    """Takes each backward pass for that of its oldest forward pass."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.waiting: list[Tensor] = []

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        out = super().sum(rows, route)
        if out.requires_grad:
            self.waiting.append(route.weights.detach().clone())
            out.register_hook(lambda _: self._restore(route))
        return out

    def _restore(self, route: Route) -> None:
        oldest = self.waiting.pop(0)
        if oldest.shape == route.weights.shape:
            route.weights.data.copy_(oldest)
