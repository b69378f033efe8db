"""What does the subject make of these tokens? Every rank sends them all, twice over, in unlike batches."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.context import NotMeasured, RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.core.drops import queues_of
from epgate.gates.experts.probe import weighted_sum
from epgate.gates.identify.tokens import Tokens, pack, unpack, widened
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.scripted import LAYOUTS, ScriptedBatch, random_batch

HOMES = "the rank of each expert"


def answer_key(rank: int, again: bool) -> str:
    return f"the answer of rank {rank}" + (", asked again" if again else "")


def record(context: RankContext, count: int, ask: Callable[[Tensor, bool], Tensor], most: int) -> None:
    """Put `ask(tokens, again)` for all `count` tokens into the facts: in full batches, then backwards in mixed ones."""
    for again in (False, True):
        order = torch.arange(count).flip(0) if again else torch.arange(count)
        out = torch.empty(count, context.geometry.hidden, dtype=torch.bfloat16)
        for part in _cut(order, [min(size, most) for size in (1, 2, 7, most, most)] if again else [most]):
            out[part] = ask(part, again).detach().cpu()
            context.tick()
        context.facts[answer_key(context.rank, again)] = pack(out=out)


def _cut(order: Tensor, sizes: list[int]) -> Iterator[Tensor]:
    for size in itertools.cycle(sizes):
        if not len(order):
            return
        yield order[:size]
        order = order[size:]


def run(context: RankContext) -> None:
    tokens, instance, world = Tokens(**unpack(context.params["tokens"])), Instance(context), context.world
    # To a combine, "by expert" means as the rows lie, so one that declares it may fairly follow a shuffle.
    by_row = context.declared.reduction.endswith(("by_expert", "rounded_products"))
    context.facts[HOMES] = json.dumps(instance.homes.tolist())

    def ask(part: Tensor, again: bool) -> Tensor:
        some = tokens[part]
        if not context.declared.limits.capacity:
            return summed(some, again)
        # Idle tokens raise a capacity that goes by the call's tokens. Then the batch is halved until it all fits.
        if context.declared.limits.inactive_slots:
            some = some.padded(context.geometry.max_tokens)
        batch = everywhere(some)
        queues = queues_of(instance, batch.routes, batch.weights)
        if queues and (queues.kept() == (queues.queue >= 0)).all():
            return summed(some, again)[: len(part)]
        if len(part) == 1:
            raise NotMeasured("its capacity drops routes even where each rank sends one token")
        return torch.cat([ask(half, again) for half in part.chunk(2)])

    def everywhere(some: Tokens) -> ScriptedBatch:
        routes = Routes(some.ids.repeat(world, 1).numpy(), np.full(world, len(some)))
        return replace(random_batch(context.spec, routes), weights=some.weights.repeat(world, 1), literal=True)

    def summed(some: Tokens, again: bool) -> Tensor:
        terms = widened(some.terms, context.geometry.hidden)
        if context.declared.kind in ("experts", "layer"):
            return weighted_sum(instance, terms, some.ids, some.weights)[0]
        # Delivery is checked as in any gate: without it, the rows could not be given their terms.
        batch = replace(everywhere(some), outputs=rows.table(terms), layout=LAYOUTS[0 if again and not by_row else 1])
        return instance.call(batch).run(oracle=False).out

    record(context, len(tokens), ask, context.params["batch"])
