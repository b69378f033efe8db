"""Recognises an undeclared capacity in a layer's wrong output. It decides nothing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from typing import get_args

import numpy as np
import torch

from epgate.gates.core import drops
from epgate.gates.core.call import Call
from epgate.gates.core.chunks import Ints
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.reference import Reference
from epgate.gates.quantised.stacks import freedom_of
from epgate.oracles.bounds import BF16
from epgate.oracles.capacity import Load, Mask, Queues
from epgate.oracles.experts import OUT
from epgate.subjects.declaration import Keeps, Per

# The oracle is dear at a model's sizes: the tokens that it sees, the capacities that it tries, and on how many tokens.
_SAMPLE, _TRIES, _CONFIRMING = 256, 8, 16
_FEWEST = 2  # wrong tokens: some capacity fits almost any one lost route


def explain_lost_routes(call: Call[ExpertBatch], tokens: Ints) -> str:
    """For these of the rank's tokens, by their numbers in the world."""
    batch, tokens = call.batch, np.sort(tokens[:: -(len(tokens) // _SAMPLE + 1)])  # with the last
    wrong = _is_wrong(call, batch, tokens)
    load, some = drops.load_of(call.instance, batch.routes, batch.weights), tokens[wrong][:_CONFIRMING]
    if len(some) < _FEWEST:
        return ""
    for queues, room in islice(_capacities(load, call.instance.rank, tokens, wrong), _TRIES):
        if not _is_wrong(call, batch.with_ids(np.where(queues.kept(), load.ids, -1)), some).any():
            return f"The output fits a capacity. {drops.advice(queues, room)}, and add dropped(self)"
    return ""


def _is_wrong(call: Call[ExpertBatch], batch: ExpertBatch, tokens: Ints) -> Mask:
    call.context.tick()
    freedom = freedom_of(call.geometry, call.context.declared)
    due = Reference([batch], call.geometry, call.device, freedom).expect(OUT, tokens)
    got = call.out.detach()[torch.from_numpy(tokens - call.span.start)].double()
    slack = due.slack() if callable(due.slack) else due.slack
    return (~((got - due.exact).abs() <= slack + BF16 * got.abs())).any(dim=1).cpu().numpy()


def _capacities(load: Load, rank: int, tokens: Ints, wrong: Mask) -> Iterator[tuple[Queues, int]]:
    """Those under which just the wrong tokens lose a route of any weight, each with its room; the roundest first."""
    weighted = (load.ids[tokens] >= 0) & (load.weights[tokens] != 0)
    by_factor: dict[tuple[str, str, int], tuple[int, Queues]] = {}
    by_rows: dict[tuple[str, str, int], Queues] = {}
    for per, keeps in product(get_args(Per), (keeps for keeps in get_args(Keeps) if keeps != "any")):
        queues = Queues(load, per, keeps)
        last = np.where(weighted, queues.positions()[tokens], -1).max(axis=1)
        rooms = range(last[~wrong].max(initial=0) + 1, last[wrong].min() + 1)
        for order, factor in enumerate(drops.FACTORS if rooms else ()):
            sized = replace(queues, factor=factor)
            if (room := int(sized.room[0 if sized.shared else rank * sized.places])) in rooms:
                by_factor.setdefault((per, keeps, room), (order, sized))
        by_rows |= {(per, keeps, room): replace(queues, rows=room) for room in rooms[-_TRIES:]}
    yield from ((sized, key[2]) for key, (_, sized) in sorted(by_factor.items(), key=lambda item: item[1][0]))
    yield from ((sized, key[2]) for key, sized in by_rows.items() if key not in by_factor)
