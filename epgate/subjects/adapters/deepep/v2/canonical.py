"""The canonical combine over V2, which only moves bytes.

Tokens go out by dispatch, as over V1. Rows cannot return that way: V2's dispatch keeps room on every rank for the most
that any rank sends, and one rank may hold every route of the world. So they are fetched by its combine.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.deepep.canonical import CanonicalOver, LabelledPeers, Mover, ranks_of
from epgate.subjects.adapters.deepep.library import dense
from epgate.subjects.adapters.deepep.v2.base import LIMITS, SMS, V2Subject, capacity_of, require_options
from epgate.subjects.adapters.deepep.v2.link import COMBINE_COLUMNS, Link, Mode, Shape, is_one_domain
from epgate.subjects.protocols import Geometry, round_up

_REQUEST_WORDS = 8  # the narrowest row that dispatch takes
_LABEL_BYTES = 16


class Canonical(V2Subject, CanonicalOver):
    limits = {**LIMITS, "width_multiple": 16}

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        geometry: Geometry,
        device: torch.device | str,
        overlap: str = "none",
        sms: int = SMS,
    ) -> None:
        super().__init__(group, geometry, device, overlap)
        one_domain = is_one_domain(self.package, self.group)
        mode, (there, back) = self.calls(geometry, self.world, one_domain, overlap=overlap, sms=sms)
        fetching = Link(self.package, self.group, mode, back)  # the larger, as a rule
        self.link = Link(self.package, self.group, mode, there)
        self.mover = _SortingMover(self.link, _FetchingPeers(fetching, self.device), geometry)

    @classmethod
    def calls(cls, geometry: Geometry, world: int, one_domain: bool, **options: Any) -> tuple[Mode, list[Shape]]:
        sms, capacity, top_k = options.get("sms", SMS), capacity_of(geometry), geometry.top_k
        require_options({}, {"sms": sms})
        there = Shape(capacity, geometry.experts, top_k, 2 * geometry.hidden, scale_words=2 + 2 * top_k)
        # As many rows at once as fit in the memory that the way there needs.
        columns = round_up(geometry.hidden + _LABEL_BYTES, COMBINE_COLUMNS)
        back = Shape(capacity * (world if one_domain else 1), world, 1, 4 * _REQUEST_WORDS, 0, columns, expand=True)
        return Mode(sms, asynchronous=options.get("overlap") == "event"), [there, back]


class _SortingMover(Mover):
    """V2's order comes from atomics. Its own `deterministic` would copy every row once more."""

    def _in_order(self, tokens: Tensor) -> Tensor:
        return tokens.argsort()


class _FetchingPeers(LabelledPeers):
    """A rank asks for each row with a top-1 token whose only expert is a rank, and combine brings the answer.

    Combine adds +0 to a lone row, which would change a -0 or a NaN. So each byte travels as a whole number in BF16,
    half a row at a time, and each half has the row's labels.
    """

    def __init__(self, link: Link, device: torch.device) -> None:
        super().__init__(link.group, device)
        self.link = link

    def deliver(self, rows: Tensor, labels: Tensor, send: list[int], receive: list[int]) -> tuple[Tensor, Tensor]:
        count, reach = sum(receive), self.link.shape.capacity
        requests = torch.zeros(count, _REQUEST_WORDS, dtype=torch.int32, device=self.device)
        requests[:, :2] = self.numbered(receive, torch.full((count,), self.rank))
        sources = ranks_of(receive, self.device)[:, None]
        firsts = torch.tensor([0, *send]).cumsum(0).to(self.device)
        mine = dense(rows).view(torch.uint8), dense(labels.int()).view(torch.uint8)
        moved, moved_labels = (part.new_empty(count, part.shape[1]) for part in mine)
        for start in range(0, int(self.all_gather(torch.tensor([count])).max()), reach):
            now = slice(start, start + reach)
            asked = self.link.dispatch(requests[now], sources[now], self.world)
            # A damaged request gets another row, whose labels then give it away.
            asker, place = asked.rows[:, 0].clamp(0, self.world - 1), asked.rows[:, 1]
            picks = (firsts[asker] + place).clamp(0, len(rows) - 1)
            self._answer(*mine, picks, asked.handle, moved[now], moved_labels[now])
        return moved.view(rows.dtype), moved_labels.view(torch.int32)

    def _answer(self, rows: Tensor, labels: Tensor, picks: Tensor, handle: Any, out: Tensor, got: Tensor) -> None:
        """All are bytes. `out` and `got` take the rows and the labels that this rank asked for."""
        half, end = rows.shape[1] // 2, rows.shape[1] // 2 + labels.shape[1]
        wire = torch.empty(len(picks), self.link.shape.columns, dtype=torch.bfloat16, device=self.device)
        wire[:, half:end], wire[:, end:] = labels[picks], 0
        seen = []
        for columns in (slice(half), slice(half, None)):
            wire[:, :half] = rows[:, columns].index_select(0, picks)
            arrived, _ = self.link.combine(wire, handle)
            out[:, columns] = arrived[:, :half]
            seen.append(arrived[:, half:end].to(torch.uint8))
        got.copy_(seen[0].masked_fill((seen[0] != seen[1]).any(dim=1, keepdim=True), 0x7F))  # no row has these
