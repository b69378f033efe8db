"""What does the subject make of these tokens? Every rank sends them all, twice over, in unlike batches."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates import fields
from epgate.gates.batch import random_batch
from epgate.gates.combine_flight import LAYOUTS, CombineFlight
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.experts.probe import weighted_sum
from epgate.gates.flight import Flight
from epgate.gates.identify.tokens import Tokens, pack, unpack, widened
from epgate.gates.placement import expert_ranks
from epgate.gates.redundant.flights import Stepwise
from epgate.gates.redundant.inputs import wired
from epgate.gates.redundant.loaded import Loaded
from epgate.gates.routing import Routes
from epgate.gates.transport_flight import TransportFlight

HOMES = "the rank of each expert"


def answer_key(rank: int, again: bool) -> str:
    return f"the answer of rank {rank}" + (", asked again" if again else "")


def record(trial: RankContext, count: int, ask: Callable[[Tensor, bool], Tensor], most: int) -> None:
    """Put `ask(tokens, again)` for all `count` tokens into the facts: in full batches, then backwards in mixed ones."""
    for again in (False, True):
        order = torch.arange(count).flip(0) if again else torch.arange(count)
        out = torch.empty(count, trial.geometry.hidden, dtype=torch.bfloat16)
        for part in _cut(order, [min(size, most) for size in (1, 2, 7, most, most)] if again else [most]):
            out[part] = ask(part, again).detach().cpu()
            trial.tick()
        trial.facts[answer_key(trial.rank, again)] = pack(out=out)


def _cut(order: Tensor, sizes: list[int]) -> Iterator[Tensor]:
    for size in itertools.cycle(sizes):
        if not len(order):
            return
        yield order[:size]
        order = order[size:]


def run(trial: RankContext) -> None:
    tokens, subject, kind = Tokens(**unpack(trial.params["tokens"])), trial.open(), trial.declared.kind
    trial.facts[HOMES] = json.dumps(expert_ranks(trial, subject).tolist())
    if kind == "redundant":
        subject = Loaded(trial, subject, wired(trial.scene).weights)

    def ask(part: Tensor, again: bool) -> Tensor:
        some = tokens[part]
        some = replace(some, terms=widened(some.terms, trial.geometry.hidden))
        if kind in ("experts", "layer"):
            return weighted_sum(trial, subject, some.terms, some.ids, some.weights)
        return _combined(_dispatched(trial, subject, some, again))

    record(trial, len(tokens), ask, trial.params["batch"])


def _dispatched(trial: RankContext, subject: Any, tokens: Tokens, again: bool) -> Flight:
    """Delivery is checked as in any gate: without it, the rows could not be given their terms."""
    routes = Routes(tokens.ids.repeat(trial.world, 1).numpy(), np.full(trial.world, len(tokens)))
    batch = replace(
        random_batch(trial.scene, routes),
        weights=tokens.weights.repeat(trial.world, 1),
        outputs=fields.table(tokens.terms),
        literal=True,
    )
    flight: Flight
    if isinstance(subject, Loaded):
        flight = Stepwise(subject, batch)
    elif trial.declared.kind == "transport":
        flight = TransportFlight(trial, subject, batch)
    else:
        flight = CombineFlight(trial, subject, batch)
        flight.layout = LAYOUTS[0 if again else 1]
    flight.dispatch()
    if isinstance(flight, Stepwise):
        flight.script()
    return flight


def _combined(flight: Flight) -> Tensor:
    trial, (function, inputs) = flight.trial, flight.combine_call()
    out: Tensor = trial.call("combine", function, *inputs.values())
    if not trial.check.tensor("combine", "the output", out, (len(flight.mine), trial.geometry.hidden), torch.bfloat16):
        raise Abandoned
    trial.settle("combine")
    return out
