"""Batches with extreme values for real experts: all 8 bits, the whole exponent range, and NaN."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.check import NAN
from epgate.gates.core.chunks import Ints
from epgate.gates.experts.batch import ExpertBatch, ExpertWeights
from epgate.gates.experts.whole import Steps
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes, dealt
from epgate.gates.inputs.rows import INFINITY

Build = Callable[[InputSpec, Routes], ExpertBatch]

# Far outside FP16 and FP8, on each side and for each input, and well inside FP32 for every product.
RANGES = {
    "large values": Steps(x=2.0**20, gate=2.0**4, up=2.0**17, down=2.0**-30, weights=2.0**17, grad=2.0**-30),
    "small values": Steps(x=2.0**-26, gate=2.0**32, up=2.0**-26, down=2.0**20, weights=2.0**-26, grad=2.0**20),
}


def _among(spec: InputSpec, pool: Ints) -> Ints:
    """Ids for a full world of tokens, drawn from these experts if there are K of them."""
    geometry, rng = spec.geometry, np.random.default_rng([spec.seed, 17])
    pool = pool if len(pool) >= geometry.top_k else np.arange(geometry.experts)
    return rng.permuted(np.tile(pool, (geometry.max_tokens * spec.world, 1)), axis=1)[:, : geometry.top_k].copy()


def poisoned_tokens(build: Build, spec: InputSpec, routes: Routes) -> ExpertBatch:
    """The first and last token of each rank, where a clamped or wrapped index lands, and every seventh."""
    geometry = spec.geometry
    # Poisoned tokens keep to the experts in the middle, so that the others' gradients can be judged.
    doomed = (np.arange(geometry.top_k) + geometry.experts // 2) % geometry.experts
    ids = _among(spec, np.arange(geometry.experts))
    place = np.arange(len(ids)) % geometry.max_tokens
    poisoned = (place % 7 == 0) | (place == geometry.max_tokens - 1)
    at, chosen = np.flatnonzero(poisoned), torch.from_numpy(poisoned)
    ids[at] = doomed
    if spec.declared.limits.inactive_slots:
        ids[at[1::2]] = -1  # padding
        ids[~poisoned & (place % 3 == 0), -1] = -1
    batch = build(spec, dealt(ids, spec.world))
    values = torch.tensor([NAN, NAN, INFINITY, -INFINITY])[(chosen.cumsum(0) - 1) % 4]
    poison = rows.table(values[:, None].expand(-1, geometry.hidden))
    return replace(
        batch,
        x=rows.either(chosen, poison, batch.x),
        grad=rows.either(chosen, poison, batch.grad),
        weights=batch.weights.masked_fill(chosen[:, None], 1.0),
        spoilt_tokens=at,
        spoilt_experts=doomed,
        literal=True,
    )


def poisoned_experts(build: Build, spec: InputSpec, routes: Routes) -> ExpertBatch:
    """The first and last expert, where an id of -1 lands, have no rows. A third has a few."""
    experts = spec.geometry.experts
    doomed = np.array([0, experts - 1, experts // 2])
    ids = _among(spec, np.setdiff1d(np.arange(experts), doomed))
    ids[(np.arange(len(ids)) % 9 == 4) & ~(ids == doomed[2]).any(axis=1), 0] = doomed[2]
    if spec.declared.limits.inactive_slots:
        ids[1::3, -1] = -1
        ids[2::11] = -1
    batch = build(spec, dealt(ids, spec.world))

    def poisoned(source: ExpertWeights, some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        hit, (gate_up, down) = torch.from_numpy(np.isin(some, doomed)).to(device), source(some, device)
        hit = hit.view(-1, *[1] * (down.dim() - 1))
        return gate_up.masked_fill_(hit, NAN), down.masked_fill_(hit, NAN)

    batch = replace(batch, biases=partial(poisoned, batch.biases) if batch.biases else None)
    weights = partial(poisoned, batch.experts)
    spoilt = np.flatnonzero(np.isin(ids, doomed).any(axis=1))
    return replace(batch, experts=weights, spoilt_tokens=spoilt, spoilt_experts=doomed, literal=True)
