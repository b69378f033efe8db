"""Are just the routes past the declared capacity dropped, whole, and counted?

Every gate holds a subject to its capacity. This one makes sure that the capacity is met exactly, and passed.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import NotMeasured, RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.core.drops import queues_of
from epgate.gates.core.reach import MOST_SLOTS, why_moot
from epgate.gates.inputs.routing import Routes, routes_of
from epgate.gates.inputs.sizes import fitted
from epgate.oracles.capacity import Queues

# On each rank. Between them, an even share is a whole number, just above one and just below.
TOKENS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33)
LEAST_TOKENS = 41


def cases(builder: CaseBuilder) -> Iterator[Case]:
    capacity, geometry = builder.declared.limits.capacity, builder.geometry
    if capacity is None:
        return
    tokens, spare = max(LEAST_TOKENS, (capacity.rows or 0) + 9), 2 * math.ceil(capacity.factor or 1)
    sizes = fitted(builder, 16, 8, max(4 * spare, 2 * builder.world), 1, tokens)
    yield builder.case("one route below the capacity, at it, and above", sizes=sizes, edge=True)
    top_k = min(geometry.top_k, 4) if builder.tokens(tokens) == tokens else MOST_SLOTS
    top_k = (
        top_k
        if capacity.per.endswith("rank")
        else min(top_k, max((builder.declared.limits.max_experts or 2**31) // spare, 1))
    )
    sizes = fitted(builder, 16, 8, top_k * max(spare, builder.world), top_k, tokens)
    if capacity.per.endswith("rank"):  # so that one rank can hold all of a token's experts
        sizes["top_k"] = min(sizes["top_k"], sizes["experts"] // builder.world)
    yield builder.case("crowded experts, at many sizes", sizes=sizes, edge=False)


def run(context: RankContext) -> None:
    instance, dropped = Instance(context), 0
    batches = (_at_the_edge if context.params["edge"] else _crowded)(instance)
    for context.check.step, routes in enumerate(batches):
        # Weights that differ, and weights of which many are equal.
        values = (("ordinary", "exact") if instance.driver.has_experts else ("noise", "whole numbers"))[
            context.check.step % 2
        ]
        batch = batch_of(context.spec.reseeded(context.check.step), values, routes)
        instance.call(batch, wants=True).run()
        dropped += int((routes.ids >= 0).sum() - _queues(instance, routes).kept().sum())
        context.tick()
    declared = context.declared
    if not context.params["edge"]:
        if not (dropped or why_moot("capacity", declared.kind, declared.limits, context.world)):
            raise NotMeasured("no case within the declared limits goes past the capacity")
        context.notes.add(f"{dropped:,} routes past its capacity were dropped")


def _queues(instance: Instance, routes: Routes) -> Queues:
    """For counting: the ids name places, so they are renamed to suit the rank of each expert."""
    ids = np.append(np.argsort(instance.homes, kind="stable"), -1)[routes.ids]
    queues = queues_of(instance, Routes(ids, routes.counts), torch.zeros(ids.shape))
    if queues is None:
        raise NotMeasured("the subject declares no capacity")
    return queues


def _crowded(instance: Instance) -> Iterator[Routes]:
    spec, most = instance.spec, instance.geometry.max_tokens
    for number, tokens in enumerate((*(tokens for tokens in TOKENS if tokens < most), most, most)):
        yield routes_of(spec.resized(max_tokens=tokens).routed("hot-expert", number % 2).reseeded(number))
    for number in range(2):  # where a token loses some of its routes, and keeps others
        yield routes_of(spec.routed("skewed", number))
    if spec.declared.limits.unequal_tokens:  # where each rank has a capacity of its own, or all share one
        full = routes_of(spec.routed("hot-expert"))
        for routing in ("uneven", "idle-rank"):
            counts = routes_of(spec.routed(routing)).counts
            yield Routes(full.ids[: counts.sum()], counts)
    yield from _one_slot_elsewhere(instance)


def _one_slot_elsewhere(instance: Instance) -> Iterator[Routes]:
    """Under a large capacity only hot experts overflow, and their tokens lose every route or none. So every other
    token gives one slot to an idle expert, and then leaves it inactive."""
    routes, rng = routes_of(instance.spec.routed("hot-expert")), np.random.default_rng(instance.context.seed)
    idle = np.setdiff1d(np.arange(instance.geometry.experts), routes.ids)
    for others in (idle, np.full(int(instance.context.declared.limits.inactive_slots), -1)):
        if len(others):
            ids, tokens = routes.ids.copy(), np.arange(0, len(routes.ids), 2)
            ids[tokens, rng.integers(0, ids.shape[1], len(tokens))] = rng.choice(others, len(tokens))
            yield replace(routes, ids=ids)


def _at_the_edge(instance: Instance) -> Iterator[Routes]:
    """With one slot a token, the last expert's queue has each length in turn, and the other tokens go elsewhere."""
    geometry, world, rng = instance.geometry, instance.world, np.random.default_rng(instance.context.seed)
    routes = routes_of(instance.spec.routed("balanced"))
    queues, last = _queues(instance, routes), geometry.experts - 1
    elsewhere = np.arange(geometry.experts - geometry.experts // queues.places)
    if not len(elsewhere):
        elsewhere = np.array([-1 if instance.context.declared.limits.inactive_slots else last])
    for past in (-1, -1, 0, 0, 1, 1):
        ids = rng.choice(
            elsewhere, (1 if queues.shared else world, geometry.max_tokens * (world if queues.shared else 1))
        )
        ids[:, : queues.room[0] + past] = last
        yield replace(routes, ids=rng.permuted(ids, axis=1).reshape(-1, 1))
