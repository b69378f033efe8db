"""The canonical combine over DeepEP, which only moves bytes.

Labels ride in the int32 channel that DeepEP has for scales, so a row is no wider than it was.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.deepep.base import DeepEPSubject
from epgate.subjects.adapters.deepep.library import dense
from epgate.subjects.adapters.deepep.link import Arrival, Calls, Link
from epgate.subjects.kernels.delivery import DeliveryError
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.peers import Peers
from epgate.subjects.transports.routes import Handle, RouteMover


class CanonicalOver(DeepEPSubject):
    """Every rank of `group` makes the same calls, backward included. What one rank refuses, all refuse."""

    reduction = "canonical_v1"
    features = (*DeepEPSubject.features, "collective-refusal", "canonical-gradients")
    mover: "Mover"

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Handle]:
        """Rows come by source rank, token and slot."""
        sent = self.mover.dispatch(x, expert_ids, weights)
        return sent.rows, sent.row_experts, sent.handle

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        return self.mover.combine(rows, handle)


class Canonical(CanonicalOver):
    """Over V1, whose own combine is never called."""

    def __init__(
        self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device | str, overlap: str = "none"
    ) -> None:
        super().__init__(group, geometry, device, overlap)
        link = Link(self.package, self.group, asynchronous=overlap == "event")
        self.mover = Mover(link, _SendingPeers(link, self.device), geometry)


def _send(link: Calls, rows: Tensor, ids: Tensor, experts: int, labels: Tensor, with_ids: bool) -> Arrival:
    # V1 moves ids only beside weights, and the real weights stay with their token's owner.
    weights = torch.zeros(ids.shape, dtype=torch.float32, device=ids.device) if with_ids else None
    return link.dispatch(dense(rows).view(torch.uint8), ids, experts, weights, labels.int())


def ranks_of(counts: list[int], device: torch.device) -> Tensor:
    """Each row's rank, for rows that come rank by rank."""
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(device)


class LabelledPeers(Peers):
    """Moves no row without labels."""

    def deliver(self, rows: Tensor, labels: Tensor, send: list[int], receive: list[int]) -> tuple[Tensor, Tensor]:
        """BF16 rows and their int32 labels, as they arrive."""
        raise NotImplementedError

    def move(self, parts: Sequence[Tensor], send: list[int], receive: list[int]) -> list[Tensor]:
        """Rows with their labels, which the caller admits; or gradients alone, whose order is checked here."""
        rows, *given = parts
        labels = given[0] if given else self.numbered(send, torch.full((sum(send),), self.rank))
        moved, labels = self.deliver(rows, labels, send, receive)
        if given:
            return [moved, labels]
        sound = torch.equal(labels, self.numbered(receive, ranks_of(receive, torch.device("cpu"))))
        breach = f"labels: gradient rows were lost, repeated or reordered (on rank {self.rank})"
        self.agree("delivery of gradients", None if sound else DeliveryError(breach))
        return [moved]

    def numbered(self, counts: list[int], ranks: Tensor) -> Tensor:
        """[n,2]: `ranks`, and each row's place among those between the same two ranks."""
        places = torch.cat([torch.arange(count) for count in counts])
        return torch.stack([ranks, places], dim=1).int().to(self.device)


class _SendingPeers(LabelledPeers):
    """Moves each route as a top-1 token whose only expert is a rank."""

    def __init__(self, link: Link, device: torch.device) -> None:
        super().__init__(link.group, device)
        self.link = link

    def deliver(self, rows: Tensor, labels: Tensor, send: list[int], receive: list[int]) -> tuple[Tensor, Tensor]:
        arrival = _send(self.link, rows, ranks_of(send, self.device)[:, None], self.world, labels, with_ids=False)
        return arrival.rows.view(rows.dtype), cast(Tensor, arrival.scales)


class Mover(RouteMover):
    """Sends a token's row once to each rank, and copies it there for each of its slots."""

    def __init__(self, link: Calls, peers: LabelledPeers, geometry: Geometry) -> None:
        super().__init__(link.group, geometry, peers.device)
        self.link, self.peers = link, peers
        self.local_experts = geometry.experts // link.world

    def _lay_out(self, expert_ids: Tensor, destinations: Tensor | None) -> tuple[Tensor, Tensor, list[int]]:
        self.link.check(expert_ids, self.geometry.experts)
        return super()._lay_out(expert_ids, destinations)

    def _carry(
        self,
        x: Tensor,
        expert_ids: Tensor,
        order: Tensor,
        sent: list[int],
        arrived: list[int],
        extras: Sequence[Tensor],
    ) -> list[Tensor]:
        rank, top_k = self.peers.rank, self.geometry.top_k
        tokens = torch.arange(len(x), device=x.device)[:, None]
        contributors = expert_ids.div(self.local_experts, rounding_mode="floor")
        marks = torch.cat([torch.full_like(tokens, rank), tokens, expert_ids, contributors], dim=1)
        arrival = _send(self.link, x, expert_ids, self.geometry.experts, marks, with_ids=True)

        marks = cast(Tensor, arrival.scales).long()
        sources, tokens, ids, contributors = marks.split([1, 1, top_k, top_k], dim=1)
        in_order = self._in_order(sources[:, 0] * self.geometry.max_tokens + tokens[:, 0])
        row, slot = (contributors[in_order] == rank).nonzero(as_tuple=True)
        row = in_order[row]
        labels = torch.stack([sources[row, 0], tokens[row, 0], slot, ids[row, slot]], dim=1)
        breach = self._breach(arrival, ids, contributors == rank, labels, arrived)
        self.peers.agree("received layout", DeliveryError(f"{breach} (on rank {rank})") if breach else None)
        return [arrival.rows.view(x.dtype).index_select(0, row), labels.int()]

    def _in_order(self, tokens: Tensor) -> Tensor:
        """The arrived rows by source and token, given each one's number in the world. V1 promises that order."""
        return torch.arange(len(tokens), device=tokens.device)

    def _breach(self, arrival: Arrival, ids: Tensor, here: Tensor, labels: Tensor, arrived: list[int]) -> str | None:
        """Holds what DeepEP says arrived against the labels that travelled, and against what the peers announced."""
        geometry, first = self.geometry, self.peers.rank * self.local_experts
        local_ids = cast(Tensor, arrival.local_ids).cpu()
        ids, here, (source, token, slot, expert) = ids.cpu(), here.cpu(), labels.cpu().unbind(1)
        if not torch.equal(local_ids, (ids - first).masked_fill(~here, -1)):
            return "labels: DeepEP's expert ids differ from those that travelled with the rows"
        if ((expert < first) | (expert >= first + self.local_experts)).any() or not here.any(dim=1).all():
            return "labels: a row arrived for an expert that is not here"
        if not torch.equal(source, ranks_of(arrived, source.device)):
            return f"accounting: the peers announced {arrived} routes, but others arrived, or in another order"
        places = (source * geometry.max_tokens + token) * geometry.top_k + slot
        if ((token < 0) | (token >= geometry.max_tokens)).any() or (places.diff() <= 0).any():
            return "injectivity: a token arrived twice, out of order or out of range"
        counts = (expert - first).bincount(minlength=self.local_experts).tolist()
        if counts != arrival.counts:
            return f"accounting: DeepEP counted {arrival.counts} rows for each expert, but {counts} arrived"
        return None
