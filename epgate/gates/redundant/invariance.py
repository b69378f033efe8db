"""Do a token's bytes stay the same under any plan: other neighbours, position, rank, slot count and world size?"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from epgate.gates import fields
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes, raw
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.redundant.flights import forward
from epgate.gates.redundant.inputs import dense, routes_named, sized
from epgate.gates.redundant.loaded import Loaded, open_with_slots

PROBES = 6
NEIGHBOURS = ("all-empty", "balanced", "hot-expert", "skewed", "starved-rank")


def cases(setting: CaseBuilder) -> Iterator[Case]:
    case = sized(setting, "probe tokens", sizes={"max_tokens": max(setting.geometry.max_tokens, 4 * PROBES)})
    yield replace(case, across_worlds=setting.declared.limits.world_invariant)


def run(trial: RankContext) -> None:
    geometry, limits, rng = trial.geometry, trial.declared.limits, np.random.default_rng(trial.seed)
    # The same probes on every rank and at every world.
    probe_ids = np.stack([rng.permutation(geometry.experts)[: geometry.top_k] for _ in range(PROBES)])
    weights = rng.uniform(0.1, 1.5, (geometry.max_tokens, geometry.top_k)).astype(np.float32)
    noise = fields.noise(trial.seed, geometry.hidden)
    layers = [Loaded(trial, trial.open(), partial(dense, trial.scene))]
    rounds = [(name, layers[0]) for name in NEIGHBOURS]
    if limits.fewer_slots:
        rounds.append(("starved-rank", Loaded(trial, open_with_slots(trial, slots=1), layers[0].source)))
    first = None
    for step, (name, loaded) in enumerate(rounds):
        trial.check.step = step
        routes = routes_named(trial.scene, name, tokens=geometry.max_tokens - PROBES)
        ids = np.concatenate([probe_ids, routes.ids[routes.span(trial.rank)]])
        order = np.roll(np.arange(len(ids)), step * (trial.rank + 1))
        tokens = np.where(order < PROBES, order, order + trial.rank * geometry.max_tokens)
        inputs = (noise(tokens, 0 * tokens), torch.from_numpy(ids[order]), torch.from_numpy(weights[order]))
        out = trial.call("combine", forward, loaded.subject, loaded.layer, *(part.to(trial.device) for part in inputs))
        if not trial.check.tensor("combine", "the output", out, (len(ids), geometry.hidden), torch.bfloat16):
            raise Abandoned
        probes = out.detach().cpu()[torch.from_numpy(order.argsort()[:PROBES])]
        if first is None:
            first = probes
            trial.check.that(
                "combine", bool(first.isfinite().all() and first.any()), "the output is zero or not finite"
            )
            trial.check.output(first)
            trial.facts["the probe tokens' output"] = hashlib.sha256(raw(first).numpy().tobytes()).hexdigest()
        what = f"among {name} neighbours with {loaded.slots} slots, the output, against that with no neighbours,"
        trial.check.bits("combine", what, probes, first, axes("probe token", "column"))
        trial.tick()
