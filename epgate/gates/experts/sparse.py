"""A batch for the bends of an activation, at any size.

The bound on a dense sum of ordinary values grows with its length, until it hides a dropped clamp. Here each channel
reads one column for its gate and one for its up value, and each column of the output reads few channels.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.chunks import Ints, moved
from epgate.gates.experts.batch import ExpertBatch, ordinary_batch, remembered
from epgate.gates.experts.form import formula, shapes
from epgate.gates.inputs.routing import Routes
from epgate.gates.quantised.encoding import Spread


def sparse_batch(spec: InputSpec, routes: Routes) -> ExpertBatch:
    """Gates and up values of both signs, of which about half lie past a clamp."""
    geometry, rng = spec.geometry, np.random.default_rng([spec.seed, 23])
    curves, wires = formula(geometry), np.arange(max(geometry.hidden, geometry.intermediate))
    channels, each = wires % geometry.intermediate, geometry.intermediate

    def wired(size: float, count: int) -> tuple[Ints, np.ndarray]:
        """For each expert, the column of each wire and its weight."""
        columns = rng.permuted(np.tile(wires % geometry.hidden, (geometry.experts, 1)), axis=1)[:, :count]
        return columns, size * rng.choice(np.array([-2, -1.25, 1, 1.5, 2], np.float32), columns.shape)

    first = [wired(curve.bend, each) for curve in (curves.gate, curves.up) if curve]
    read, factors = (np.concatenate(parts, axis=1) for parts in zip(*first, strict=True))
    written, shares = wired(1 / curves.gate.bend, len(wires))

    def matrices(name: str, some: Ints, device: torch.device, row: Ints, column: Ints, values: np.ndarray) -> Tensor:
        height, width = shapes(geometry)[name]
        out = torch.zeros(len(some), height, width, dtype=torch.bfloat16, device=device)
        flat = (np.arange(len(some))[:, None] * height + row) * width + column
        out.view(-1)[moved(flat.ravel(), device)] = moved(values[some].ravel(), device).bfloat16()
        return out

    def experts(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        return (
            matrices("w_gate_up", some, device, np.arange(read.shape[1]), read[some], factors),
            matrices("w_down", some, device, written[some], channels, shares),
        )

    return replace(ordinary_batch(spec, routes), experts=remembered(experts, geometry), encoding=Spread(spec.seed))
