"""What do the subject's own GEMMs and activation make of dense weights? Only another subject can say if it agrees."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.experts.batch import ExpertBatch, ordinary_batch
from epgate.gates.identify.sums import record
from epgate.gates.inputs.routing import routes_for
from epgate.gates.quantised.encoding import Spread
from epgate.gates.quantised.stacks import decoded
from epgate.subjects.protocols import Geometry

TOKENS = 12
LARGE = 2.0**14  # added to a sum of about 1, it leaves FP32 with little more than BF16's precision


def _cancelling(batch: ExpertBatch) -> ExpertBatch:
    """Two large terms of every GEMM sum cancel, which brings the order of the rest into the leading bits."""

    def x(tokens: Tensor, slots: Tensor) -> Tensor:
        values = batch.x(tokens, slots)
        values[:, -1] = values[:, 0]
        return values

    def experts(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        gate_up, down = batch.experts(some, device)
        halves = gate_up.unflatten(1, (2, -1))
        halves[:, :, -1] = halves[:, :, 0]
        for matrix in (gate_up, down):
            matrix[:, :, 0] *= LARGE
            matrix[:, :, -1] = -matrix[:, :, 0]
        return gate_up, down

    return replace(batch, x=x, experts=experts)


def _stored_in(format: str, batch: ExpertBatch, geometry: Geometry) -> ExpertBatch:
    """Scales are powers of two, so a subject that takes BF16 weights can be given the very same numbers."""
    stored = replace(batch, encoding=Spread())

    def experts(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        gate_up, down = decoded(stored, replace(geometry, format=format), some, device)
        return gate_up.bfloat16(), down.bfloat16()

    return stored if geometry.format == format else replace(batch, experts=experts)


def run(context: RankContext) -> None:
    instance, top_k = Instance(context), context.geometry.top_k
    batch = ordinary_batch(context.spec, routes_for(context.spec, np.array([TOKENS])))
    # Each token has one slot of weight 1, so that the sum over slots has no say.
    batch = replace(batch, weights=torch.eye(top_k)[torch.arange(TOKENS) % top_k], literal=True)
    if context.params["cancelling"]:
        batch = _cancelling(batch)
    if (format := context.params.get("format", "bf16")) != "bf16":
        batch = _stored_in(format, batch, context.geometry)
    first = None

    def ask(part: Tensor, again: bool) -> Tensor:
        nonlocal first
        mine = batch.take(np.tile(part.numpy(), instance.world), np.full(instance.world, len(part)))
        call = instance.call(mine, after=first).run(oracle=False)
        first = first or call
        return call.out

    record(context, TOKENS, ask, context.geometry.max_tokens)
