"""A redundant-expert buffer on torch.distributed. Weights stay sharded: a rank holds its own experts and its slots."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.protocols import Geometry
from epgate.subjects.redundant.buffer import Expert, Layout, Rows, Storage
from epgate.subjects.redundant.planner import Plan, balance
from epgate.subjects.transports.routes import Handle, RouteMover


@dataclass(frozen=True)
class Sent:
    plan: Plan
    handle: Handle
    places: Tensor  # [N] where each row that arrived lies among the padded groups


@dataclass(frozen=True)
class Block:
    """Experts as rows of one matrix, each with its gate, up and down side by side, so that they travel together."""

    flat: Tensor  # [n, 3·I·H]
    parts: Expert
    rows: list[Expert]


class DistributedBuffer:
    def __init__(
        self, group: dist.ProcessGroup | None, geometry: Geometry, device: torch.device, slots: int, padding: int
    ) -> None:
        self.mover = RouteMover(group, geometry, device)
        self.peers = self.mover.peers
        self.geometry, self.slots, self.padding = geometry, slots, padding
        self.local = geometry.experts // self.peers.world
        self.first = self.peers.rank * self.local
        # One set of slots serves every layer.
        self._pools = {torch.bfloat16: self._block(slots, torch.bfloat16)}
        self._guests: list[tuple[Rows, int]] = []

    def place(self, home: Expert, trainable: bool) -> Storage:
        own, weights = self._rows(torch.bfloat16)
        for part, source in zip(own.parts, home, strict=True):
            part.copy_(source)
        own_grads, grads = self._rows(torch.float32) if trainable else (None, None)
        return Storage(own.parts, weights, grads, (own, own_grads))

    def dispatch(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, problem: Exception | None
    ) -> tuple[Tensor, Layout]:
        rank, device = self.peers.rank, self.peers.device
        # A rank that refuses still plans, with no routes, so that its peers reach the mover's agreement.
        ids = expert_ids.cpu().numpy() if problem is None else np.empty((0, self.geometry.top_k), np.int64)
        counts = torch.from_numpy(np.bincount(ids[ids >= 0], minlength=self.geometry.experts))
        plan = self.plan(self.peers.all_gather(counts))
        destinations = torch.from_numpy(plan.destinations(rank, ids)).to(device)
        arrived = self.mover.dispatch(x, expert_ids, weights, destinations=destinations, problem=problem)
        ends = plan.cu_seqlens(rank, self.padding).tolist()
        places = torch.from_numpy(plan.places(rank, self.padding, arrived.row_experts.cpu().numpy())).to(device)
        rows = arrived.rows.new_zeros(ends[-1], self.geometry.hidden).index_copy_(0, places, arrived.rows)
        return rows, Layout(ends, plan.experts_to_copy(rank), Sent(plan, arrived.handle, places))

    def plan(self, counts: Tensor) -> Plan:
        return balance(counts.numpy(), self.slots)

    def prefetch(self, storage: Storage, layout: Layout) -> None:
        plan: Plan = layout.native.plan
        self._evict()
        if not any(plan.borrowed):
            return
        lent, to_ranks, from_ranks = self._traffic(plan)
        fetched = self.peers.move_few(storage.native[0].flat[lent], to_ranks, from_ranks)
        pool = self._pools[torch.bfloat16].flat
        pool[: len(fetched)] = fetched[: self.slots]
        # With no shared memory to read them from, experts beyond the slots visit their global row for one step.
        if guests := plan.borrowed[self.peers.rank][self.slots :]:
            self._host(storage.weights, guests, self._split(fetched[self.slots :]))
            if storage.grads is not None:
                self._host(storage.grads, guests, self._block(len(guests), torch.float32))

    def combine(self, rows: Tensor, layout: Layout | None, problem: Exception | None) -> Tensor:
        sent = cast(Sent, layout and layout.native)
        if problem is not None:
            return self.mover.combine(rows, cast(Handle, None), problem=problem)
        return self.mover.combine(rows.index_select(0, sent.places), sent.handle)

    def reduce_grad(self, storage: Storage, layout: Layout) -> None:
        plan: Plan = layout.native.plan
        if not any(plan.borrowed):
            return
        borrowed = plan.borrowed[self.peers.rank]
        used = self._pools[torch.float32].flat[: len(borrowed)]
        guests = [cast(Expert, cast(Rows, storage.grads)[expert]) for expert in borrowed[self.slots :]]
        flat = [torch.cat([part.flatten() for part in guest])[None] for guest in guests]
        outgoing = torch.cat([used, *flat]) if flat else used
        lent, to_ranks, from_ranks = self._traffic(plan)
        returned = self.peers.move_few(outgoing, from_ranks, to_ranks)
        # One at a time, by ascending rank and slot: no atomics, so a rerun gives the same bytes.
        for expert, grad in zip(lent, returned, strict=True):
            storage.native[1].flat[expert].add_(grad)
        for cleared in (used, *(part for guest in guests for part in guest)):
            cleared.zero_()

    def destroy(self) -> None:
        self._evict()
        self._pools.clear()

    def _traffic(self, plan: Plan) -> tuple[list[int], list[int], list[int]]:
        """The home rows that this rank lends, by taker and slot; how many go to each rank; how many come from each."""
        rank, local = self.peers.rank, self.local
        lent = [[e - self.first for e in taken if e // local == rank] for taken in plan.borrowed]
        homes = [expert // local for expert in plan.borrowed[rank]]
        from_ranks = [homes.count(home) for home in range(self.peers.world)]
        return [row for rows in lent for row in rows], [len(rows) for rows in lent], from_ranks

    def _rows(self, dtype: torch.dtype) -> tuple[Block, Rows]:
        if dtype not in self._pools:
            self._pools[dtype] = self._block(self.slots, dtype)
        own = self._block(self.local, dtype)
        rows: Rows = [None] * self.geometry.experts
        rows[self.first : self.first + self.local] = own.rows
        return own, [*rows, *self._pools[dtype].rows]

    def _block(self, count: int, dtype: torch.dtype) -> Block:
        size = 3 * self.geometry.intermediate * self.geometry.hidden
        return self._split(torch.zeros(count, size, dtype=dtype, device=self.peers.device))

    def _split(self, flat: Tensor) -> Block:
        hidden, intermediate = self.geometry.hidden, self.geometry.intermediate
        gate, up, down = flat.view(len(flat), 3, intermediate, hidden).unbind(1)
        parts = Expert(gate, up, down.view(len(flat), hidden, intermediate))
        return Block(flat, parts, parts.rows())

    def _host(self, rows: Rows, experts: list[int], block: Block) -> None:
        for expert, row in zip(experts, block.rows, strict=True):
            rows[expert] = row
            self._guests.append((rows, expert))

    def _evict(self) -> None:
        while self._guests:
            rows, expert = self._guests.pop()
            rows[expert] = None
