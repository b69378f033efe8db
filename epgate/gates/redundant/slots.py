"""Does each slot equal its source, and is it the slot that compute reads?

Replicated source weights hide an adapter that computes from `experts_to_copy[b]` instead of row E+b, so the gate
fills the source rows with NaN. A routing that needs no slot, such as `all-empty`, is followed on the same instance
by one that does, so no case passes without a slot.
"""

import os
from collections.abc import Iterator
from unittest.mock import patch

import numpy as np
import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.redundant.flights import Stepwise, require_slot_use
from epgate.gates.redundant.inputs import forcing, sized, wired, wired_batch
from epgate.gates.redundant.loaded import PROJECTIONS, Loaded, poison, restorer
from epgate.gates.redundant.together import barrier
from epgate.gates.routing import Routes

OTHERS_SETTINGS = {"SGLANG_DEEPEP_BF16_DISPATCH": "1"}


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for draw in setting.draws(1):
        yield sized(setting, f"draw {draw.number}", draw)
    if setting.routing == "skewed":
        yield sized(setting, "after an earlier step and layer", stale=True)
        yield sized(setting, "with DeepEP's BF16 fallback set", environment=OTHERS_SETTINGS)


def run(trial: RankContext) -> None:
    scene, stale = trial.scene, trial.params.get("stale", False)
    flights: list[Stepwise] = []

    def step(layer: int, routes: Routes | None = None) -> None:
        trial.check.step = len(flights)
        flights.append(probe(Stepwise(layers[layer], wired_batch(scene, experts[layer], routes))))
        trial.tick()

    with patch.dict(os.environ, trial.params.get("environment", {})):
        subject, experts = trial.open(), [wired(scene, layer) for layer in range(1 + stale)]
        layers = [Loaded(trial, subject, one.weights) for one in experts]
        for loaded in layers:
            poison(loaded.tensors(loaded.slot_rows))
        step(0)
        if stale or not flights[0].groups.slots_used:
            step(0, forcing(scene))  # another plan on the same layer
        if stale:
            step(1, forcing(scene))  # the same plan on another layer
    require_slot_use(trial, flights)


def probe(flight: Stepwise) -> Stepwise:
    """One forward whose slot groups are computed while every source row is NaN."""
    flight.dispatch()
    flight.prefetch()
    healthy = flight.compute().clone()
    flight.check_outputs()
    if flight.groups.slots_used:
        # A source row may be its home's own memory, and in use there, so the other groups keep their first result.
        in_slots = torch.from_numpy(np.flatnonzero(flight.groups.group >= flight.trial.geometry.experts))
        in_slots = in_slots.to(healthy.device)
        flight.outputs = healthy.index_copy_(0, in_slots, _without_sources(flight)[in_slots])
        flight.check_outputs(
            "with the source rows poisoned, the expert's output",
            "A slot's group must compute with row E+b; experts_to_copy[b] says only what to prefetch",
        )
        _check_slots_are_read(flight)
        flight.outputs = healthy
    flight.combine()
    return flight


def _without_sources(flight: Stepwise) -> torch.Tensor:
    loaded, trial = flight.loaded, flight.trial
    sources = loaded.tensors({*loaded.home, *(expert for expert in flight.experts_to_copy if expert >= 0)})
    restore = restorer(sources)
    barrier(trial)
    poison(sources)
    barrier(trial)
    outputs = flight.compute()
    barrier(trial)
    restore()
    return outputs


def _check_slots_are_read(flight: Stepwise) -> None:
    """NaN in one projection of a slot must reach all of its group: no hidden copy stands in for it."""
    loaded, trial, groups = flight.loaded, flight.trial, flight.groups
    turns = {row: (row + trial.rank + trial.check.step) % len(PROJECTIONS) for row in loaded.slot_rows}
    parts = [row[turns[number]] for number, row in loaded.rows(turns).items()]
    restore = restorer(parts)
    poison(parts)
    reached = flight.compute().isnan().any(dim=1).cpu().numpy()[: len(groups.group)]
    restore()
    for row in np.unique(groups.group[(groups.group >= loaded.slot_rows.start) & (groups.token >= 0)]).tolist():
        trial.check.that(
            "experts",
            reached[(groups.group == row) & (groups.token >= 0)].all(),
            f"the {PROJECTIONS[turns[row]]} of weight row {row}, slot {row - loaded.slot_rows.start}, was filled with "
            f"NaN, and group {row}'s output was not: compute does not read the slot",
        )
