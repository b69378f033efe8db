"""Does every bit pattern survive dispatch and prefetch, and does a NaN stay in its own token?"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from epgate.gates import fields
from epgate.gates.batch import random_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.flight import NAN
from epgate.gates.redundant.flights import Stepwise
from epgate.gates.redundant.inputs import routes_named, sized, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded
from epgate.gates.redundant.plan import scripted_trip


def cases(setting: CaseBuilder) -> Iterator[Case]:
    hidden = setting.width(max(setting.geometry.hidden, 128))
    tokens = -(-(2**16) // ((hidden - fields.STAMP) * setting.world))
    yield sized(setting, "bit patterns", sizes={"hidden": hidden, "max_tokens": tokens}, patterns=True)
    yield sized(setting, "NaN in tokens and inactive slots", patterns=False)


def _every_pattern(trial: RankContext, experts: Tensor) -> tuple[Tensor, Tensor]:
    hidden, intermediate = trial.geometry.hidden, trial.geometry.intermediate
    size = hidden * intermediate
    bits = ((experts[:, None] * (3 * size + 1) + torch.arange(3 * size)) * 40503).to(torch.int16).view(torch.bfloat16)
    w_gate_up, w_down = (part.contiguous() for part in bits.split(2 * size, dim=1))
    return w_gate_up.view(len(experts), 2 * intermediate, hidden), w_down.view(len(experts), hidden, intermediate)


def run(trial: RankContext) -> None:
    scene, subject = trial.scene, trial.open()
    if trial.params["patterns"]:
        batch = random_batch(scene)
        x, outputs = fields.stamped(fields.patterns(trial.geometry.hidden)), fields.poisoned(batch.outputs, 5)
        loaded = Loaded(trial, subject, lambda experts: _every_pattern(trial, experts))
        scripted_trip(loaded, replace(batch, x=x, outputs=outputs), prefetch=True)
        return
    experts = wired(scene)
    routes = routes_named(scene, "dropped-slots") if trial.declared.limits.inactive_slots else None
    batch = wired_batch(scene, experts, routes, nan_every=7)
    batch.weights[torch.from_numpy(batch.routes.ids < 0)] = NAN
    Stepwise(Loaded(trial, subject, experts.weights), batch).fly()
