"""Subjects that do other than they declare: narrowing, a capacity, equal tokens, DeepEP's layout."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.faults import fault, sound
from epgate.subjects.faults.combines import Combine
from epgate.subjects.faults.everyday import (
    NARROWS,
    SMALL,
    Dropping,
    DroppingHeaviest,
    DroppingLayer,
    EqualTokens,
    Narrowing,
    TokenRows,
)
from epgate.subjects.faults.experts_sound import LoopOnRanks
from epgate.subjects.faults.transports import Route, Sent, Transport

TokensSent = tuple[Tensor, Tensor, Tensor, Any]


@sound
class NarrowingCombine(Combine):
    """Narrows its routing weights before the canonical sum, and says so."""

    limits = {**SMALL, **NARROWS, "subgroups": True}
    features = ("canonical-gradients",)

    def narrow(self, weights: Tensor) -> Tensor:
        return weights.bfloat16().float()

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row, self.narrow(weights))


@fault("delivery")
class NarrowsUndeclared(Narrowing):
    """Narrows its routing weights, and declares only its order."""

    limits = SMALL


@fault("delivery")
class NeverNarrows(Narrowing):
    """Declares narrowed weights, and multiplies by the FP32 ones."""

    def narrow(self, weights: Tensor) -> Tensor:
        return weights


@fault("arithmetic")
class NarrowsTwice(NarrowingCombine):
    """Rounds its weights to 11 bits, as FP16 would, and then to BF16."""

    def narrow(self, weights: Tensor) -> Tensor:
        first = (weights.detach().view(torch.int32) + 2**12 & -(2**13)).view(torch.float32)
        return super().narrow(weights + (first - weights.detach()))


@fault("arithmetic")
class NarrowsByTruncation(NarrowingCombine):
    """Cuts off the low half of each weight."""

    def narrow(self, weights: Tensor) -> Tensor:
        return super().narrow(
            weights + ((weights.detach().view(torch.int32) & -(2**16)).view(torch.float32) - weights.detach())
        )


@fault("gradients")
class NarrowsForwardOnly(NarrowingCombine):
    """Takes its rows' gradient with the FP32 weights."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        narrow, wide = (
            super().sum(rows.detach(), slot_to_row, weights),
            Combine.sum(self, rows, slot_to_row, weights.detach()),
        )
        return narrow + (wide - wide.detach())


@fault("gradients")
class TruncatesWeightGradient(Narrowing):
    """Narrows the gradient of its weights to 6 bits."""

    def narrow(self, weights: Tensor) -> Tensor:
        narrow = weights.bfloat16()
        if narrow.requires_grad:
            narrow.register_hook(lambda grad: (grad.view(torch.int16) & -4).view(torch.bfloat16))
        return narrow


@fault("delivery")
class EqualTokensUndeclared(EqualTokens):
    """Refuses unequal numbers of tokens, and does not say so."""

    limits = SMALL


@fault("sequence")
class EqualTokensStaleWeights(EqualTokens):
    """Has a buffer of weights for each number of tokens, and fills it only once unless it is training."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        first = vars(self).setdefault("buffers", {}).setdefault(len(ids), weights.detach().clone())
        return super().plan(ids, weights if weights.requires_grad else first)


@fault("delivery")
class DropsUndeclared(Dropping):
    """Drops the routes past a capacity that it does not declare."""

    limits = SMALL


@fault("capacity")
class DropsTooMuch(Dropping):
    """Rounds its capacity down."""

    def room(self, ids: Tensor) -> int:
        return max(1, int(ids.numel() / self.geometry.experts * self.factor))


@fault("capacity")
class KeepsTooMuch(Dropping):
    """Has room for one route more where an even share is a whole number."""

    def room(self, ids: Tensor) -> int:
        return int(ids.numel() / self.geometry.experts * self.factor) + 1


@fault("capacity")
class DropsTheFirst(Dropping):
    """Keeps the last routes, where it declares the first."""

    def order(self, ids: Tensor, weights: Tensor) -> Tensor:
        return super().order(ids, weights).flip(0)


@fault("capacity")
class DropsByMagnitude(DroppingHeaviest):
    """Takes a negative weight for a heavy one."""

    def order(self, ids: Tensor, weights: Tensor) -> Tensor:
        return super().order(ids, weights.abs())


@fault("capacity")
class CountsTokens(Dropping):
    """Counts the tokens that lost a route, and not the routes."""

    def dropped(self, handle: Any) -> Any:
        return int(handle.lost.any(dim=1).sum())


@fault("delivery")
class CountsInactiveSlots(Dropping):
    """Counts an inactive slot as a dropped route."""

    def dropped(self, handle: Any) -> Any:
        return (handle.ids < 0).sum()


@fault("in-flight")
class CountsTheLatestCall(Dropping):
    """Reports the drops of its latest dispatch, whichever handle it is asked of."""

    features = ("in-flight",)

    def send(self, x: Tensor, route: Route) -> Sent:
        self.latest = route
        return super().send(x, route)

    def dropped(self, handle: Any) -> Any:
        return super().dropped(self.latest)


@fault("capacity")
class DropsHalfARoute(Dropping):
    """Sends a dropped route's row all the same, and only leaves it out of the sum."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        route = Transport.plan(self, ids, weights.masked_fill(lost := self.overflow(ids, weights), 0.0))
        route.lost = lost
        return route


@fault("capacity")
class DroppedRouteReadsARow(Dropping):
    """Sends no row for a dropped route, and adds the first row in its place."""

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        route.slot_to_row = route.slot_to_row.masked_fill(route.lost, 0)
        return super().sum(rows, route)


@fault("capacity")
class DropsWholeTokens(Dropping):
    """Drops every route of a token that loses one."""

    def overflow(self, ids: Tensor, weights: Tensor) -> Tensor:
        return super().overflow(ids, weights).any(dim=1, keepdim=True) & (ids >= 0)

    def dropped(self, handle: Any) -> Any:
        return handle.lost


@fault("capacity")
class LayerCountsWhatItKeeps(DroppingLayer):
    """Counts its dropped routes, and computes them all the same."""

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        super().routes(expert_ids)
        return LoopOnRanks.routes(self, expert_ids)


@fault("delivery")
class TokenRowsUndeclared(TokenRows):
    """Returns DeepEP's layout without the feature."""

    features = ()


@fault("delivery")
class TokenRowsRepeated(TokenRows):
    """Sends a token to a rank once for each of its experts there."""

    def places(self, ids: Tensor) -> tuple[Tensor, ...]:
        return (ids // self.local == torch.arange(self.world, device=self.device)[:, None, None]).nonzero(
            as_tuple=True
        )[:2]


@fault("delivery")
class TokenRowsLoseASlot(TokenRows):
    """Marks the last slot as foreign in every row that has another."""

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> TokensSent:
        rows, row_ids, row_weights, handle = super().send(x, ids, weights)
        row_ids[(row_ids[:, :-1] >= 0).any(dim=1), -1] = -1
        return rows, row_ids, row_weights, handle


@fault("delivery")
class TokenRowsNarrowOnTheWire(TokenRows):
    """Sends its routing weights in BF16, and does not say so."""

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> TokensSent:
        return super().send(x, ids, weights.bfloat16().float())


@fault("gradients")
class TokenRowsNarrowWeightGradient(TokenRows):
    """Brings the gradient of its routing weights back in BF16."""

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> TokensSent:
        sent = super().send(x, ids, weights)
        if sent[2].requires_grad:
            sent[2].register_hook(lambda grad: grad.bfloat16().float())
        return sent


@fault("arithmetic")
class TokenRowsReturnInFp16(TokenRows):
    """Brings each rank's sum back in FP16."""

    def sum(self, rows: Tensor, handle: Any) -> Tensor:
        return super().sum(rows.half(), handle)
