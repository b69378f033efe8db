"""Who sends what to whom. Every rank derives the whole world's routing from the seed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from epgate.gates.core.case import InputSpec, RoutingSample
from epgate.gates.core.chunks import Ints, chunks
from epgate.subjects.protocols import Geometry, ceil_div, round_up

_MOST_CLOCKS = 2**20


@dataclass(frozen=True)
class Routes:
    ids: Ints  # [G,K] for the world's G tokens, rank by rank; -1 is an inactive slot
    counts: Ints  # [R] tokens on each rank

    def rows_by_expert(self, experts: int) -> Ints:
        return np.bincount(self.ids[self.ids >= 0], minlength=experts)

    def span(self, rank: int) -> slice:
        start = int(self.counts[:rank].sum())
        return slice(start, start + int(self.counts[rank]))

    def every_rank_sends(self) -> bool:
        return all((self.ids[self.span(rank)] >= 0).any() for rank in range(len(self.counts)))

    def name(self, token: int) -> str:
        """A token of the world, as its owner numbers it."""
        rank = int(self.counts.cumsum().searchsorted(token, side="right"))
        return f"token {token - self.span(rank).start} of rank {rank}"


def dealt(ids: Ints, world: int) -> Routes:
    """These tokens, shared evenly among the ranks."""
    return Routes(ids, np.array([len(part) for part in np.array_split(ids, world)], dtype=np.int64))


def _levelled(counts: Ints) -> Ints:
    return np.full_like(counts, counts.max())


def _trimmed(routes: Routes) -> Routes:
    """Every rank keeps as many tokens as the emptiest has."""
    least, starts = routes.counts.min(), routes.counts.cumsum() - routes.counts
    return Routes(routes.ids[(starts[:, None] + np.arange(least)).ravel()], np.full_like(routes.counts, least))


@dataclass(frozen=True)
class _Sampler:
    rng: np.random.Generator
    geometry: Geometry
    world: int
    number: int
    level: bool = False  # every rank gets as many tokens as the fullest

    @property
    def full(self) -> Ints:
        return np.full(self.world, self.geometry.max_tokens, dtype=np.int64)

    @property
    def local(self) -> int:
        return self.geometry.experts // self.world

    @property
    def odd_rank(self) -> int:
        """The rank that is singled out: the last, the first, then any."""
        return (self.world - 1, 0, int(self.rng.integers(self.world)))[min(self.number, 2)]

    def sample(self, counts: Ints, load: NDArray[np.float64] | None = None) -> Routes:
        """K distinct experts a token, in proportion to `load`, in no particular slot order."""
        counts = _levelled(counts) if self.level else counts
        tokens, k = int(counts.sum()), self.geometry.top_k
        if load is None and self.geometry.experts >= k * k:
            return Routes(self._redrawn_until_distinct(tokens), counts)
        experts, ids = self.geometry.experts, np.empty((tokens, k), np.int64)
        rates = (
            np.ones(experts, np.float32) if load is None else np.maximum(load / load.max(), 1e-25).astype(np.float32)
        )
        likely = np.flatnonzero(rates > 1e-25)
        among = likely if len(likely) >= k else np.arange(experts)
        # The K earliest of exponential clocks are a weighted sample without replacement.
        for part in chunks(tokens, max(1, _MOST_CLOCKS // len(among))):
            clocks = self.rng.standard_exponential((part.stop - part.start, len(among)), dtype=np.float32)
            ids[part] = among[np.argpartition((clocks + 1e-9) / rates[among], k - 1, axis=1)[:, :k]]
        return Routes(self.rng.permuted(ids, axis=1), counts)

    def _redrawn_until_distinct(self, tokens: int) -> Ints:
        """Where repeats are rare, this costs K numbers a token and not E."""
        ids, again = np.empty((tokens, self.geometry.top_k), np.int64), np.arange(tokens)
        while len(again):
            ids[again] = drawn = self.rng.integers(0, self.geometry.experts, (len(again), ids.shape[1]))
            drawn.sort(axis=1)
            again = again[(drawn[:, 1:] == drawn[:, :-1]).any(axis=1)]
        return ids

    def only(self, experts: Ints) -> NDArray[np.float64]:
        load = np.zeros(self.geometry.experts)
        load[experts] = 1.0
        return load


def _balanced(r: _Sampler) -> Routes:
    return r.sample(r.full)


def _skewed(r: _Sampler) -> Routes:
    load = 1.0 / (1.0 + r.rng.permutation(r.geometry.experts))
    first = r.odd_rank * r.local
    load[first : first + r.local] += 1.0
    return r.sample(r.full, load)


def _hot_expert(r: _Sampler) -> Routes:
    k, experts = r.geometry.top_k, r.geometry.experts
    # Neighbours first, so that as few ranks as possible take the whole world's tokens.
    hot = (np.arange(experts - k, experts), np.arange(k), r.rng.permutation(experts)[:k])[min(r.number, 2)]
    return r.sample(r.full, r.only(hot))


def _empty_experts(r: _Sampler) -> Routes:
    experts = r.geometry.experts
    busy = max(r.geometry.top_k, experts // 4)
    return r.sample(r.full, r.only(np.arange(busy) if r.number == 1 else r.rng.permutation(experts)[:busy]))


def _starved_rank(r: _Sampler) -> Routes:
    starved = r.odd_rank
    routes = r.sample(r.full, r.only(np.flatnonzero(np.arange(r.geometry.experts) // r.local != starved)) + 1e-30)
    # Where the other ranks hold fewer than K experts, the remaining slots are inactive.
    routes.ids[routes.ids // r.local == starved] = -1
    return routes


def _idle_rank(r: _Sampler) -> Routes:
    counts = r.full
    counts[r.odd_rank] = 0
    if r.number == 2:
        counts = r.full - counts if r.world > 1 else counts  # all but one are idle
    return r.sample(counts)


def _all_empty(r: _Sampler) -> Routes:
    return r.sample(0 * r.full)


def _uneven(r: _Sampler) -> Routes:
    spread = np.linspace(1, r.geometry.max_tokens, max(r.world, 3)).astype(np.int64)
    return r.sample(r.rng.permutation(spread)[: r.world])


def _dropped_slots(r: _Sampler) -> Routes:
    routes = r.sample(r.full)
    ids = routes.ids
    ids[r.rng.random(ids.shape) < 0.3] = -1
    ids[r.number % 3 :: 5] = -1
    if r.world > 1:
        ids[routes.span(r.odd_rank)] = -1
    if r.number == 2:
        ids[:] = -1
    return routes


_BUILT_IN: dict[str, Callable[[_Sampler], Routes]] = {
    "balanced": _balanced,
    "skewed": _skewed,
    "hot-expert": _hot_expert,
    "empty-experts": _empty_experts,
    "starved-rank": _starved_rank,
    "idle-rank": _idle_rank,
    "all-empty": _all_empty,
    "uneven": _uneven,
    "dropped-slots": _dropped_slots,
}


def route(
    draw: RoutingSample,
    geometry: Geometry,
    world: int,
    seed: int,
    *,
    inactive_slots: bool = True,
    unequal_tokens: bool = True,
) -> Routes:
    """The world's routing, with expert e on rank e // (E // R). Without `inactive_slots`, tokens that have one go."""
    sampler = _Sampler(np.random.default_rng([seed, draw.number]), geometry, world, draw.number, not unequal_tokens)
    if draw.ids is not None:
        ids = np.array(draw.ids, dtype=np.int64).reshape(-1, geometry.top_k)[: world * geometry.max_tokens]
        routes = dealt(ids, world)
    elif draw.load is not None:
        routes = sampler.sample(sampler.full, np.array(draw.load, dtype=np.float64))
    else:
        routes = _BUILT_IN[draw.routing](sampler)
    if not inactive_slots:
        whole = (routes.ids >= 0).all(axis=1)
        owners = np.repeat(np.arange(world), routes.counts)
        routes = Routes(routes.ids[whole], np.bincount(owners[whole], minlength=world).astype(np.int64))
    return routes if unequal_tokens else _trimmed(routes)


def routes_of(spec: InputSpec) -> Routes:
    """The routing of a case."""
    limits = spec.declared.limits
    allowed = {"inactive_slots": limits.inactive_slots, "unequal_tokens": limits.unequal_tokens}
    return route(spec.case.draw, spec.geometry, spec.world, spec.seed, **allowed)


def routes_for(spec: InputSpec, counts: Ints) -> Routes:
    """The case's routing for these numbers of tokens on the ranks, drawn as one batch and then dealt out.

    For a subject that takes only equal numbers, every rank gets the largest.
    """
    counts = counts if spec.declared.limits.unequal_tokens else _levelled(counts)
    return Routes(route(spec.case.draw, replace(spec.geometry, max_tokens=int(counts.sum())), 1, spec.seed).ids, counts)


def covering_routes(spec: InputSpec, alone: bool = False) -> Routes:
    """The experts take turns, so the fewest tokens give each of them a row. With `alone`, only slot t % K of token t
    counts as a turn."""
    geometry, top_k = spec.geometry, spec.geometry.top_k
    order = np.random.default_rng([spec.seed, 4]).permutation(geometry.experts)
    tokens = min(spec.world * geometry.max_tokens, max(covering_tokens(geometry, alone), spec.world))  # no idle rank
    tokens = tokens if spec.declared.limits.unequal_tokens else round_up(tokens, spec.world)
    token, slot, before = np.arange(tokens)[:, None], np.arange(top_k), spec.case.draw.number * tokens
    turns = before + token + (slot - token) % top_k if alone else (before + token) * top_k + slot
    return dealt(order[turns % len(order)], spec.world)


def covering_tokens(geometry: Geometry, alone: bool = False) -> int:
    return ceil_div(geometry.experts, 1 if alone else geometry.top_k)
