"""Which routes a declared capacity keeps."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Load:
    """The whole world's routes in one call."""

    ids: Ints  # [G,K], rank by rank; -1 is an inactive slot
    weights: NDArray[np.float32]  # [G,K]
    counts: Ints  # [R] tokens on each rank
    homes: Ints  # [E] the rank of each expert
    max_tokens: int


@dataclass(frozen=True)
class Queues:
    """Each route waits in one queue, of which only the front is kept. The fields are those of the declaration."""

    load: Load
    per: str
    keeps: str
    factor: float | None = None
    rows: int | None = None
    static: bool = False

    @property
    def shared(self) -> bool:
        """Whether all senders use the same queues."""
        return not self.per.startswith("sender-")

    @property
    def places(self) -> int:
        """The queues that one sender's routes can go to."""
        return len(self.load.homes if self.per.endswith("expert") else self.load.counts)

    @cached_property
    def queue(self) -> Ints:
        """[G,K]: each route's queue, and -1 on an inactive slot."""
        ids, counts = self.load.ids, self.load.counts
        place = ids if self.per.endswith("expert") else self.load.homes[ids]
        sender = np.repeat(np.arange(len(counts)), counts)[:, None] * (not self.shared)
        return np.where(ids < 0, -1, sender * self.places + place)

    @cached_property
    def room(self) -> Ints:
        """The routes that each queue keeps at most. The formula, in doubles, is Megatron's and DeepSpeed's."""
        counts, top_k = self.load.counts, self.load.ids.shape[1]
        tokens = np.full_like(counts, self.load.max_tokens) if self.static else counts
        shares = [int(count) * top_k / self.places for count in ([tokens.sum()] if self.shared else tokens)]
        return np.repeat([max(math.ceil(share * (self.factor or 0)), self.rows or 0) for share in shares], self.places)

    @cached_property
    def priority(self) -> NDArray[np.float64]:
        """[G,K]: the lowest is kept first. As in torch's sorts, NaN is the heaviest weight."""
        count, top_k = self.load.ids.shape
        tokens, slots = np.indices((count, top_k), np.float64)
        if self.keeps == "heaviest":
            return -np.nan_to_num(self.load.weights.astype(np.float64), nan=2e300, posinf=1e300, neginf=-1e300)
        orders = {"first": tokens * top_k + slots, "first-slots": slots * count + tokens}
        priority: NDArray[np.float64] = orders.get(self.keeps, 0 * tokens)
        return priority

    def lengths(self, routes: Mask) -> Ints:
        """How many of these routes [G,K] each queue has."""
        return np.bincount(self.queue[routes & (self.queue >= 0)], minlength=len(self.room))

    def positions(self, preferred: Mask | None = None) -> Ints:
        """[G,K]: how many routes wait before each. Of equal priorities, the `preferred` lead, and then the earlier."""
        ties = [] if preferred is None else [~preferred.ravel()]
        order = np.lexsort([*ties, self.priority.ravel(), self.queue.ravel()])
        queue, positions = self.queue.ravel()[order], np.empty(len(order), np.int64)
        positions[order] = np.arange(len(order)) - queue.searchsorted(queue)
        return positions.reshape(self.queue.shape)

    def kept(self, preferred: Mask | None = None) -> Mask:
        """[G,K]"""
        return (self.queue >= 0) & (self.positions(preferred) < self.room[self.queue])

    def name(self, queue: int) -> str:
        sender, place = divmod(queue, self.places)
        return f"{self.per.removeprefix('sender-')} {place}" + ("" if self.shared else f", from rank {sender},")
