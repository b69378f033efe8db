"""The canonical combine over DeepEP, which only moves bytes: its own combine is never called.

Labels ride in the int32 channel that DeepEP has for scales, so a row is no wider than it was.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.deepep.base import DeepEPSubject
from epgate.subjects.adapters.deepep.library import dense
from epgate.subjects.adapters.deepep.limits import check_nodes
from epgate.subjects.adapters.deepep.link import Arrival, Link
from epgate.subjects.kernels.delivery import DeliveryError
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.peers import Peers
from epgate.subjects.transports.routes import Handle, RouteMover


class Canonical(DeepEPSubject):
    """Every rank of `group` makes the same calls, backward included. What one rank refuses, all refuse."""

    reduction = "canonical_v1"
    features = (*DeepEPSubject.features, "collective-refusal", "canonical-gradients")

    def __init__(
        self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device | str, overlap: str = "none"
    ) -> None:
        super().__init__(group, geometry, device, overlap)
        self.mover = _Mover(Link(self.package, self.group, asynchronous=overlap == "event"), geometry, self.device)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Handle]:
        """Rows come by source rank, token and slot."""
        sent = self.mover.dispatch(x, expert_ids, weights)
        return sent.rows, sent.row_experts, sent.handle

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        return self.mover.combine(rows, handle)


def _send(link: Link, rows: Tensor, ids: Tensor, experts: int, labels: Tensor, with_ids: bool) -> Arrival:
    # DeepEP moves ids only beside weights, and the real weights stay with their token's owner.
    weights = torch.zeros(ids.shape, dtype=torch.float32, device=ids.device) if with_ids else None
    return link.dispatch(dense(rows).view(torch.uint8), ids, experts, weights, labels.int())


def _ranks(counts: list[int], device: torch.device) -> Tensor:
    """Each row's rank, for rows that come rank by rank."""
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(device)


class _Peers(Peers):
    """Moves each route as a top-1 token whose only expert is a rank."""

    def __init__(self, link: Link, device: torch.device) -> None:
        super().__init__(link.group, device)
        self.link = link

    def move(self, parts: Sequence[Tensor], send: list[int], receive: list[int]) -> list[Tensor]:
        """Rows with their labels, which the caller admits; or gradients alone, whose order is checked here."""
        rows, *given = parts
        labels = given[0] if given else self._numbered(send, torch.full((sum(send),), self.rank))
        arrival = _send(self.link, rows, _ranks(send, self.device)[:, None], self.world, labels, with_ids=False)
        moved, labels = arrival.rows.view(rows.dtype), cast(Tensor, arrival.scales)
        if given:
            return [moved, labels]
        sound = torch.equal(labels, self._numbered(receive, _ranks(receive, torch.device("cpu"))))
        breach = f"labels: gradient rows were lost, repeated or reordered (on rank {self.rank})"
        self.agree("delivery of gradients", None if sound else DeliveryError(breach))
        return [moved]

    def _numbered(self, counts: list[int], sources: Tensor) -> Tensor:
        """[n,2]: the source, and each row's place among those between the same two ranks."""
        places = torch.cat([torch.arange(count) for count in counts])
        return torch.stack([sources, places], dim=1).int().to(self.device)


class _Mover(RouteMover):
    """Sends a token's row once to each rank, and copies it there for each of its slots."""

    def __init__(self, link: Link, geometry: Geometry, device: torch.device) -> None:
        super().__init__(link.group, geometry, device)
        self.link = link
        self.peers = _Peers(link, device)
        self.local_experts = geometry.experts // link.world

    def _lay_out(self, expert_ids: Tensor, destinations: Tensor | None) -> tuple[Tensor, Tensor, list[int]]:
        check_nodes(expert_ids, self.geometry.experts, self.link.world)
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

        sources, tokens, ids, contributors = cast(Tensor, arrival.scales).long().split([1, 1, top_k, top_k], dim=1)
        row, slot = (contributors == rank).nonzero(as_tuple=True)
        labels = torch.stack([sources[row, 0], tokens[row, 0], slot, ids[row, slot]], dim=1)
        breach = self._breach(arrival, ids, contributors == rank, labels, arrived)
        self.peers.agree("received layout", DeliveryError(f"{breach} (on rank {rank})") if breach else None)
        return [arrival.rows.view(x.dtype).index_select(0, row), labels.int()]

    def _breach(self, arrival: Arrival, ids: Tensor, here: Tensor, labels: Tensor, arrived: list[int]) -> str | None:
        """Holds what DeepEP says arrived against the labels that travelled, and against what the peers announced."""
        geometry, first = self.geometry, self.peers.rank * self.local_experts
        local_ids = cast(Tensor, arrival.local_ids).cpu()
        ids, here, (source, token, slot, expert) = ids.cpu(), here.cpu(), labels.cpu().unbind(1)
        if not torch.equal(local_ids, (ids - first).masked_fill(~here, -1)):
            return "labels: DeepEP's expert ids differ from those that travelled with the rows"
        if ((expert < first) | (expert >= first + self.local_experts)).any() or not here.any(dim=1).all():
            return "labels: a row arrived for an expert that is not here"
        if not torch.equal(source, _ranks(arrived, source.device)):
            return f"accounting: the peers announced {arrived} routes, but others arrived, or in another order"
        places = (source * geometry.max_tokens + token) * geometry.top_k + slot
        if ((token < 0) | (token >= geometry.max_tokens)).any() or (places.diff() <= 0).any():
            return "injectivity: a token arrived twice, out of order or out of range"
        counts = (expert - first).bincount(minlength=self.local_experts).tolist()
        if counts != arrival.counts:
            return f"accounting: DeepEP counted {arrival.counts} rows for each expert, but {counts} arrived"
        return None
