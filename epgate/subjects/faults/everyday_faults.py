"""Subjects that do other than they declare: narrowing, a capacity, equal tokens, DeepEP's layout."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.combines import Combine
from epgate.subjects.faults.everyday import (
    NARROWS,
    SMALL,
    Dropping,
    DroppingLayer,
    EqualTokens,
    Narrowing,
    TokenRows,
)
from epgate.subjects.faults.experts_sound import LoopOnRanks
from epgate.subjects.faults.transports import Route, Transport

WORLD = 2
TokensSent = tuple[Tensor, Tensor, Tensor, Any]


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


@fault("arithmetic")
class NarrowsTwice(NarrowingCombine):
    """Rounds its weights to 11 bits, as FP16 would, and then to BF16."""

    def narrow(self, weights: Tensor) -> Tensor:
        first = (weights.detach().view(torch.int32) + 2**12 & -(2**13)).view(torch.float32)
        return super().narrow(weights + (first - weights.detach()))


@fault("delivery")
class EqualTokensUndeclared(EqualTokens):
    """Refuses unequal numbers of tokens, and does not say so."""

    limits = SMALL


@fault("capacity")
class DropsTooMuch(Dropping):
    """Rounds its capacity down."""

    def room(self, ids: Tensor) -> int:
        return max(1, int(ids.numel() / self.geometry.experts * self.factor))


@fault("capacity")
class CountsTokens(Dropping):
    """Counts the tokens that lost a route, and not the routes."""

    def dropped(self, handle: Any) -> Any:
        return int(handle.lost.any(dim=1).sum())


@fault("capacity")
class DropsHalfARoute(Dropping):
    """Sends a dropped route's row all the same, and only leaves it out of the sum."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        route = Transport.plan(self, ids, weights.masked_fill(lost := self.overflow(ids, weights), 0.0))
        route.lost = lost
        return route


@fault("capacity")
class LayerCountsWhatItKeeps(DroppingLayer):
    """Counts its dropped routes, and computes them all the same."""

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        super().routes(expert_ids)
        return LoopOnRanks.routes(self, expert_ids)


@fault("delivery")
class TokenRowsLoseASlot(TokenRows):
    """Marks the last slot as foreign in every row that has another."""

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> TokensSent:
        rows, row_ids, row_weights, handle = super().send(x, ids, weights)
        row_ids[(row_ids[:, :-1] >= 0).any(dim=1), -1] = -1
        return rows, row_ids, row_weights, handle
