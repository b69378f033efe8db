"""Which rank computes each route. A pure function of the routing counts, so every rank reaches the same plan."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from epgate.subjects.kernels.arguments import require_even_share

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Plan:
    counts: Ints  # [R,E] routes from each rank to each expert
    shares: Ints  # [E,R] each expert's routes that each rank computes
    borrowed: list[list[int]]  # for each rank, the experts of others that it computes, busiest first
    slots: int

    def experts_to_copy(self, rank: int) -> list[int]:
        """[B]: the expert for each slot, or -1. Borrowed experts beyond the B busiest keep their global row."""
        chosen = self.borrowed[rank][: self.slots]
        return chosen + [-1] * (self.slots - len(chosen))

    def physical_rows(self, rank: int) -> Ints:
        """[E]: the weight row, and so the group, with which this rank computes each expert."""
        rows = np.arange(len(self.shares))
        chosen = self.borrowed[rank][: self.slots]
        rows[chosen] = len(rows) + np.arange(len(chosen))
        return rows

    def cu_seqlens(self, rank: int, padding: int) -> Ints:
        """[E+B]: where each group ends, padded to a multiple of `padding`. An empty group takes no rows."""
        sizes = np.zeros(len(self.shares) + self.slots, np.int64)
        sizes[self.physical_rows(rank)] = -(-self.shares[:, rank] // padding) * padding
        return sizes.cumsum()

    def destinations(self, rank: int, expert_ids: Ints) -> Ints:
        """[T,K]: the rank for each of this rank's routes, or -1.

        An expert's routes, ordered by source rank, token and slot, are dealt to the ranks in ascending order.
        """
        active = expert_ids >= 0
        experts = expert_ids[active]
        turn = self.counts[:rank].sum(axis=0)[experts] + _occurrence(experts)
        found = np.full(expert_ids.shape, -1, np.int64)
        found[active] = (self.shares.cumsum(axis=1)[experts] <= turn[:, None]).sum(axis=1)
        return found

    def places(self, rank: int, padding: int, row_experts: Ints) -> Ints:
        """[N]: where each row that arrives at this rank goes among the padded groups."""
        starts = np.concatenate([[0], self.cu_seqlens(rank, padding)])
        found: Ints = starts[self.physical_rows(rank)[row_experts]] + _occurrence(row_experts)
        return found


def balance(counts: Ints, slots: int) -> Plan:
    """Give every rank the same number of routes, or one more where they do not divide.

    A rank borrows from at most one other, so E/R slots always suffice.
    """
    world, experts = counts.shape
    require_even_share(experts, world)
    local = experts // world
    left = counts.sum(axis=0).reshape(world, local)
    shares = np.zeros((experts, world), np.int64)
    borrowed: list[list[int]] = [[] for _ in range(world)]
    for donor, quotas in _quotas(left.sum(axis=1)).items():
        while quotas:
            taker, fullest = max(sorted(quotas), key=quotas.__getitem__), int(left[donor].argmax())
            moved = min(quotas[taker], int(left[donor, fullest]))
            shares[donor * local + fullest, taker] = moved
            borrowed[taker].append(donor * local + fullest)
            left[donor, fullest] -= moved
            quotas[taker] -= moved
            if not quotas[taker]:
                del quotas[taker]
    every = np.arange(experts)
    shares[every, every // local] = left.ravel()
    for taker, taken in enumerate(borrowed):
        taken[:] = [expert for _, expert in sorted(((shares[e, taker], e) for e in taken), reverse=True)]
    return Plan(counts, shares, borrowed, slots)


def _quotas(loads: Ints) -> dict[int, dict[int, int]]:
    """How many routes each donor hands to each taker.

    The largest surplus fills the largest deficit completely, even if the donor must then borrow in its turn.
    """
    even, odd = divmod(int(loads.sum()), len(loads))
    surplus = loads - even
    surplus[np.argsort(-loads, kind="stable")[:odd]] -= 1
    quotas: dict[int, dict[int, int]] = {}
    while surplus[donor := int(surplus.argmax())] > 0:
        taker = int(surplus.argmin())
        quotas.setdefault(donor, {})[taker] = -int(surplus[taker])
        surplus[donor] += surplus[taker]
        surplus[taker] = 0
    return quotas


def _occurrence(values: Ints) -> Ints:
    """For each entry, how many equal ones come before it."""
    order = values.argsort(kind="stable")
    ranked = values[order]
    found = np.empty_like(order)
    found[order] = np.arange(len(values)) - ranked.searchsorted(ranked)
    return found
