"""Does each slot equal its source, and is it the slot that compute reads?

Replicated source weights hide an adapter that computes from `experts_to_copy[b]` instead of row E+b, so the gate
fills the source rows with NaN. A routing that needs no slot, such as `all-empty`, is followed on the same instance
by one that does, so no case passes without a slot.
"""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.sizes import at_most
from epgate.gates.redundant.calls import RedundantCall, Steps, exact_batch, forcing, require_slot_use
from epgate.gates.redundant.collectives import barrier
from epgate.gates.redundant.groups import Groups
from epgate.gates.redundant.loaded import PROJECTIONS, LoadedLayer, poison, restorer

OTHERS_SETTINGS = {"SGLANG_DEEPEP_BF16_DISPATCH": "1"}


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for draw in builder.draws(1):
        yield builder.case(f"draw {draw.number}", draw)
    if builder.routing == "skewed":
        yield builder.case("after an earlier step and layer", sizes=at_most(builder, 128), stale=True)
        yield builder.case("with DeepEP's BF16 fallback set", sizes=at_most(builder, 128), environment=OTHERS_SETTINGS)


def run(context: RankContext) -> None:
    spec, stale = context.spec, context.params.get("stale", False)
    plans: list[Groups] = []

    def step(layer: int, routes: Routes | None = None) -> None:
        context.check.step = len(plans)
        plans.append(probe(RedundantCall(instance, exact_batch(specs[layer], routes), layer=layers[layer])))
        context.tick()

    settings = context.params.get("environment")
    with patch.dict(os.environ, settings) if settings else nullcontext():
        instance, specs = Instance(context), [spec.reseeded(layer) for layer in range(1 + stale)]
        layers = [LoadedLayer(instance, exact_batch(one).experts) for one in specs]
        for layer in layers:
            poison(layer.tensors(layer.slot_rows))
        step(0)
        if stale or not plans[0].slots_used:
            step(0, forcing(spec))  # another plan on the same layer
        if stale:
            step(1, forcing(spec))  # the same plan on another layer
    require_slot_use(context, plans)


def probe(call: RedundantCall) -> Groups:
    """One forward whose slot groups are computed while every source row is NaN."""
    steps = call.steps
    steps.dispatch()
    steps.prefetch()
    healthy = steps.compute().clone()
    call.compare_rows(healthy, "the expert's output")
    if steps.groups.slots_used:
        # A source row may be its home's own memory, and in use there, so only the slots' groups are compared.
        call.compare_rows(
            _without_sources(steps),
            "with the source rows poisoned, the expert's output",
            "A slot's group must compute with row E+b; experts_to_copy[b] says only what to prefetch",
            first_group=call.geometry.experts,
        )
        _check_slots_are_read(steps)
    steps.combine(healthy)
    call.judge()
    return steps.groups


def _without_sources(steps: Steps) -> torch.Tensor:
    layer, context = steps.layer, steps.call.context
    sources = layer.tensors({*layer.home, *(expert for expert in steps.experts_to_copy if expert >= 0)})
    restore = restorer(sources)
    barrier(context)
    poison(sources)
    barrier(context)
    outputs = steps.compute()
    barrier(context)
    restore()
    return outputs


def _check_slots_are_read(steps: Steps) -> None:
    """NaN in one projection of a slot must reach all of its group: no hidden copy stands in for it."""
    layer, context, groups = steps.layer, steps.call.context, steps.groups
    turns = {row: (row + context.rank + context.check.step) % len(PROJECTIONS) for row in layer.slot_rows}
    parts = [row[turns[number]] for number, row in layer.rows(turns).items()]
    restore = restorer(parts)
    poison(parts)
    reached = steps.compute().amax(dim=1).isnan().cpu().numpy()[: len(groups.group)]
    restore()
    for row in np.unique(groups.group[(groups.group >= layer.slot_rows.start) & (groups.token >= 0)]).tolist():
        context.check.that(
            "experts",
            reached[(groups.group == row) & (groups.token >= 0)].all(),
            f"the {PROJECTIONS[turns[row]]} of weight row {row}, slot {row - layer.slot_rows.start}, was filled with "
            f"NaN, and group {row}'s output was not: compute does not read the slot",
        )
