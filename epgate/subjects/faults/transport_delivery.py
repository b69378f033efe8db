"""Transports that bring the wrong rows, or take input that they should refuse."""

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.transports import Route, Sent, Transport


@fault("delivery")
class LostAndDoubled(Transport):
    """With an odd number of rows, the last one is lost and its neighbour arrives twice."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        at = torch.arange(len(rows), device=self.device).clamp(max=len(rows) - 1 - len(rows) % 2)
        return rows[at], experts[at], route


@fault("delivery")
class CountsDisagreeWithIds(Transport):
    """Groups rows by expert, but takes the boundaries from counts that are one row out."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        by_expert, order = experts.sort(stable=True)
        return rows, experts.index_copy(0, order[1:], by_expert[:-1]), route


@fault("delivery")
class DividesByTokens(Transport):
    """Divides by its number of tokens to size a launch, and so crashes with none."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        self.blocks_a_token = 1024 // len(ids)
        return super().plan(ids, weights)


@fault("delivery")
class CapacityDiffers(Transport):
    """Takes for granted that every rank has as many tokens as it has."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        torch.distributed.all_reduce(weights.new_zeros(len(ids) + 1), group=self.group)
        return super().plan(ids, weights)


@fault("delivery")
class SilentCapacity(Transport):
    """Drops what a hot expert is sent beyond four times its even share."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        geometry = self.geometry
        flat = ids.flatten()
        ranked, order = flat.sort(stable=True)
        place = torch.arange(len(flat), device=self.device) - torch.searchsorted(ranked, ranked)
        over = order[place >= max(4 * geometry.max_tokens * geometry.top_k // geometry.experts, 1)]
        return super().plan(flat.index_fill(0, over, -1).view(ids.shape), weights)


@fault("delivery")
class MinusOneAsIndex(Transport):
    """Looks an id of -1 up in a table, and finds the last expert."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        return super().plan(torch.arange(self.geometry.experts, device=self.device)[ids], weights)


@fault("delivery")
class SignedSort(Transport):
    """Sorts inactive slots to the front, and so shifts every row's place."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        route = super().plan(ids, weights)
        shifted = (route.slot_to_row + (ids < 0).sum()) % max(len(route.order), 1)
        route.slot_to_row = shifted.masked_fill(ids < 0, -1)
        return route


@fault("payload")
class ThroughFp16(Transport):
    """Carries rows as FP16, which holds neither very large nor very small BF16 numbers."""

    def send(self, x: Tensor, route: Route) -> Sent:
        return super().send(x.half().bfloat16(), route)


@fault("payload")
class AddedIntoZeros(Transport):
    """Adds arriving rows into a zeroed buffer, so -0 and NaN payloads change."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        return torch.zeros_like(rows) + rows, experts, route


@fault("payload")
class ZeroRowsArePadding(Transport):
    """Takes a row of zeros for an unused place in its buffer."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        return rows, experts.masked_fill((rows == 0).all(dim=1), -1), route


@fault("shapes")
class ViewsWhatItGets(Transport):
    """Reshapes x to [T,H], so a transposed one passes."""

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Sent:
        shape = len(expert_ids), self.geometry.hidden
        return super().dispatch(x.reshape(shape) if x.numel() == shape[0] * shape[1] else x, expert_ids, weights)


@fault("right-or-refused")
class IdPastTheLastIgnored(Transport):
    """Treats an id of E or more as inactive."""

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Sent:
        return super().dispatch(x, expert_ids.masked_fill(expert_ids >= self.geometry.experts, -1), weights)


@fault("right-or-refused")
class RepeatedIdSentOnce(Transport):
    """Keeps only the first of a token's slots for one expert."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        repeats = (ids[:, :, None] == ids[:, None, :]).tril(-1).any(dim=2)
        return super().plan(ids.masked_fill(repeats, -1), weights)


@fault("right-or-refused")
class CutAtMaxTokens(Transport):
    """Drops the tokens past max_tokens."""

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Sent:
        most = self.geometry.max_tokens
        if x.dim() == 2 and most < len(x) == len(expert_ids):
            x, expert_ids, weights = x[:most], expert_ids[:most], weights[:most]
        return super().dispatch(x, expert_ids, weights)


@fault("collective-refusal")
class RefusesAlone(Transport):
    """Promises that a refusal reaches its peers, and leaves them waiting."""

    features = ("collective-refusal",)


@fault("boundaries")
class ByteWideExperts(Transport):
    """Sends an expert's id in one byte."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        return rows, experts % 256, route


@fault("boundaries")
class EightSlots(Transport):
    """Unrolls eight slots, and ignores any more."""

    def sum(self, rows: Tensor, route: Route) -> Tensor:
        route.slot_to_row[:, 8:] = -1
        return super().sum(rows, route)


@fault("boundaries")
class ReceiveBufferForEvenLoad(Transport):
    """Has room for three times an even share of rows, and wraps round after that."""

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        room = 3 * self.geometry.max_tokens * self.geometry.top_k
        return rows[torch.arange(len(rows), device=self.device) % room], experts, route
