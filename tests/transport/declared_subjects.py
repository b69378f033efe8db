"""The seeded subjects, and a transport for any capacity, which counts in a loop and shares nothing with the oracle."""

import math
from collections import Counter

import more_faults
import torch
import torch.distributed as dist

from epgate.subjects.faults import everyday, everyday_faults
from epgate.subjects.faults.everyday import SMALL, TokenRows
from epgate.subjects.faults.transports import Transport


def lost_routes(capacity, everyone, geometry, homes):
    """For each rank's ids and weights as lists: the (rank, token, slot) of the routes that do not fit."""
    world, by_rank, shared = len(everyone), capacity["per"].endswith("rank"), "sender" not in capacity["per"]
    tokens = [geometry.max_tokens if capacity.get("static") else len(ids) for ids, _ in everyone]
    routes = [
        (rank, token, slot, expert, weights[token][slot])
        for rank, (ids, weights) in enumerate(everyone)
        for token, experts in enumerate(ids)
        for slot, expert in enumerate(experts)
        if expert >= 0
    ]
    keys = {
        "first": lambda route: 0,
        "first-slots": lambda route: route[2],
        "heaviest": lambda route: (not math.isnan(route[4]), 0 if math.isnan(route[4]) else -route[4]),
        "any": lambda route: hash(route[:3]),
    }
    taken, lost = Counter(), []
    for rank, token, slot, expert, _ in sorted(routes, key=keys[capacity["keeps"]]):
        share = (sum(tokens) if shared else tokens[rank]) * geometry.top_k / (world if by_rank else geometry.experts)
        queue = None if shared else rank, homes[expert] if by_rank else expert
        taken[queue] += 1
        if taken[queue] > max(math.ceil(share * capacity.get("factor", 0)), capacity.get("rows", 0)):
            lost.append((rank, token, slot, homes[expert]))
    return lost


def with_capacity(token_rows=False, **capacity):
    base = TokenRows if token_rows else Transport

    class Subject(base):
        limits = {**SMALL, **base.limits, "capacity": capacity}

        def kept(self, ids, weights):
            everyone, rank, experts = [None] * self.world, self.group.rank(), self.geometry.experts
            dist.all_gather_object(everyone, (ids.tolist(), weights.tolist()), self.group)
            lost = lost_routes(capacity, everyone, self.geometry, [e * self.world // experts for e in range(experts)])
            mask = torch.zeros_like(ids, dtype=torch.bool)
            for _, token, slot, _ in (route for route in lost if route[0] == rank):
                mask[token, slot] = True
            count = int(mask.sum()) if "sender" in capacity["per"] else sum(route[3] == rank for route in lost)
            self.report = mask if capacity["keeps"] == "any" else count
            return ids.masked_fill(mask, -1)

        def plan(self, ids, weights):
            return super().plan(self.kept(ids, weights), weights)

        def send(self, x, *route):
            return super().send(x, *((self.kept(*route), route[1]) if token_rows else route))

        def dropped(self, handle):
            return self.report

    return Subject


CAPACITIES = {
    "DeepSpeed": with_capacity(per="sender-expert", keeps="first-slots", factor=1.0, rows=4),
    "AnyOfAFixedNumber": with_capacity(per="sender-expert", keeps="any", rows=3),
    "StaticLinks": with_capacity(per="sender-rank", keeps="heaviest", factor=1.1, static=True),
    "SharedExpert": with_capacity(per="expert", keeps="heaviest", factor=0.75),
    "SharedRank": with_capacity(per="rank", keeps="first", factor=1.25),
    "TokenRowsAny": with_capacity(True, per="sender-rank", keeps="any", factor=1.0),
    "TokenRowsShared": with_capacity(True, per="expert", keeps="first-slots", rows=5),
}
UNDECLARED = {"LayerDropsUndeclared": type("Layer", (everyday.DroppingLayer,), {"limits": {}})}
SUBJECTS = {**UNDECLARED, **vars(everyday), **vars(everyday_faults), **vars(more_faults), **CAPACITIES}
