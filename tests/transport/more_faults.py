"""More faults than `selftest` has time for. Each is marked with the gate that must fail it."""

import torch

from epgate.subjects.faults.combines import Combine
from epgate.subjects.faults.everyday import (
    SMALL,
    Dropping,
    DroppingHeaviest,
    EqualTokens,
    Narrowing,
    TokenRows,
)
from epgate.subjects.faults.everyday_faults import NarrowingCombine

FAULTS = {}


def fault(gate):
    return lambda cls: FAULTS.setdefault(cls.__name__, (cls, gate))[0]


@fault("delivery")
class NeverNarrows(Narrowing):
    """Declares narrowed weights, and multiplies by the FP32 ones."""

    def narrow(self, weights):
        return weights


@fault("arithmetic")
class NarrowsByTruncation(NarrowingCombine):
    """Cuts off the low half of each weight."""

    def narrow(self, weights):
        return super().narrow(
            weights + ((weights.detach().view(torch.int32) & -(2**16)).view(torch.float32) - weights.detach())
        )


@fault("gradients")
class NarrowsForwardOnly(NarrowingCombine):
    """Takes its rows' gradient with the FP32 weights."""

    def sum(self, rows, slot_to_row, weights):
        narrow, wide = (
            super().sum(rows.detach(), slot_to_row, weights),
            Combine.sum(self, rows, slot_to_row, weights.detach()),
        )
        return narrow + (wide - wide.detach())


@fault("gradients")
class TruncatesWeightGradient(Narrowing):
    """Narrows the gradient of its weights to 6 bits."""

    def narrow(self, weights):
        narrow = weights.bfloat16()
        if narrow.requires_grad:
            narrow.register_hook(lambda grad: (grad.view(torch.int16) & -4).view(torch.bfloat16))
        return narrow


@fault("sequence")
class EqualTokensStaleWeights(EqualTokens):
    """Has a buffer of weights for each number of tokens, and fills it only once unless it is training."""

    def plan(self, ids, weights):
        first = vars(self).setdefault("buffers", {}).setdefault(len(ids), weights.detach().clone())
        return super().plan(ids, weights if weights.requires_grad else first)


@fault("delivery")
class DropsUndeclared(Dropping):
    """Drops the routes past a capacity that it does not declare."""

    limits = SMALL


@fault("capacity")
class KeepsTooMuch(Dropping):
    """Has room for one route more where an even share is a whole number."""

    def room(self, ids):
        return int(ids.numel() / self.geometry.experts * self.factor) + 1


@fault("capacity")
class DropsTheFirst(Dropping):
    """Keeps the last routes, where it declares the first."""

    def order(self, ids, weights):
        return super().order(ids, weights).flip(0)


@fault("capacity")
class DropsByMagnitude(DroppingHeaviest):
    """Takes a negative weight for a heavy one."""

    def order(self, ids, weights):
        return super().order(ids, weights.abs())


@fault("delivery")
class CountsInactiveSlots(Dropping):
    """Counts an inactive slot as a dropped route."""

    def dropped(self, handle):
        return (handle.ids < 0).sum()


@fault("in-flight")
class CountsTheLatestCall(Dropping):
    """Reports the drops of its latest dispatch, whichever handle it is asked of."""

    features = ("in-flight",)

    def send(self, x, route):
        self.latest = route
        return super().send(x, route)

    def dropped(self, handle):
        return super().dropped(self.latest)


@fault("capacity")
class DroppedRouteReadsARow(Dropping):
    """Sends no row for a dropped route, and adds the first row in its place."""

    def sum(self, rows, route):
        route.slot_to_row = route.slot_to_row.masked_fill(route.lost, 0)
        return super().sum(rows, route)


@fault("capacity")
class DropsWholeTokens(Dropping):
    """Drops every route of a token that loses one."""

    def overflow(self, ids, weights):
        return super().overflow(ids, weights).any(dim=1, keepdim=True) & (ids >= 0)

    def dropped(self, handle):
        return handle.lost


@fault("delivery")
class TokenRowsUndeclared(TokenRows):
    """Returns DeepEP's layout without the feature."""

    features = ()


@fault("delivery")
class TokenRowsRepeated(TokenRows):
    """Sends a token to a rank once for each of its experts there."""

    def places(self, ids):
        return (ids // self.local == torch.arange(self.world, device=self.device)[:, None, None]).nonzero(
            as_tuple=True
        )[:2]


@fault("delivery")
class TokenRowsNarrowOnTheWire(TokenRows):
    """Sends its routing weights in BF16, and does not say so."""

    def send(self, x, ids, weights):
        return super().send(x, ids, weights.bfloat16().float())


@fault("gradients")
class TokenRowsNarrowWeightGradient(TokenRows):
    """Brings the gradient of its routing weights back in BF16."""

    def send(self, x, ids, weights):
        sent = super().send(x, ids, weights)
        if sent[2].requires_grad:
            sent[2].register_hook(lambda grad: grad.bfloat16().float())
        return sent


@fault("arithmetic")
class TokenRowsReturnInFp16(TokenRows):
    """Brings each rank's sum back in FP16."""

    def sum(self, rows, handle):
        return super().sum(rows.half(), handle)


class Roomy(Dropping):
    """So large a capacity that only hot experts pass it."""

    factor = 8.0
    limits = {**SMALL, "capacity": {"per": "sender-expert", "keeps": "first", "factor": factor}}


@fault("capacity")
class SharesOutActiveRoutes(Roomy):
    """Leaves inactive slots out of the even share."""

    def room(self, ids):
        return super().room(ids[ids >= 0])


@fault("capacity")
class RoomyDropsWholeTokens(Roomy):
    """Drops all the routes of a token that loses one."""

    def overflow(self, ids, weights):
        return super().overflow(ids, weights).any(dim=1, keepdim=True) & (ids >= 0)
