"""A batch in which each output is one product: an activation, times one code, times that code's scale.

A token has one column that is not zero and one slot with a weight. In each expert a column opens one channel. So all
the other groups are zeros, and the output shows a whole column of the down weight, whose codes are drawn from all
that there are. So are those of up. Experts' scales lie all over the range that checkpoints use.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.chunks import Ints, moved
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.form import formula, halves, power_below
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.gates.quantised.encoding import LEVELS, Values, levels, packed, stored_scales
from epgate.gates.quantised.lossless import passes_anchors
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.formats.layout import Stored
from epgate.oracles.interval import SATURATED
from epgate.subjects.protocols import Geometry

_LARGEST_WEIGHTS = range(-13, 3)  # the exponents of an expert's: 2^-13 is a scale of 2^-21 in E4M3


@dataclass(frozen=True, eq=False)
class _Codes:
    """An `Encoding` that makes its own weights."""

    seed: int
    exponents: Ints  # [E,2]: of the largest power of two among the gate's weights, and down's, at the lowest level
    opens: Ints  # [E,H]: the channel that each column opens
    subnormal: bool  # under a global scale, the blocks' are E4M3's least

    def __call__(self, values: Values, geometry: Geometry, some: Ints, device: torch.device) -> tuple[Stored, Stored]:
        element, hidden, inner = QUANTISED_FORMATS[geometry.format].element, geometry.hidden, geometry.intermediate
        gate = torch.full((len(some), inner, hidden), element.values.index(0), dtype=torch.uint8, device=device)
        gate.scatter_(1, moved(self.opens[some, None], device), element.values.index(power_below(element.largest)))
        up = [self._drawn(geometry, some, (inner, hidden), device, 0)] if geometry.activation.gated else []
        first, down = torch.cat([gate, *up], dim=1), self._drawn(geometry, some, (hidden, inner), device, 1)
        return self._scaled(first, geometry, some, 0), self._scaled(down, geometry, some, 1)

    def _drawn(self, geometry: Geometry, some: Ints, shape: tuple[int, int], device: torch.device, salt: int) -> Tensor:
        """Each column goes through all the codes in turn, from a start of its own."""
        values = QUANTISED_FORMATS[geometry.format].element.values
        codes = np.flatnonzero(~np.isnan(values)).astype(np.uint8)
        table = moved(np.random.default_rng([self.seed, 44]).permutation(codes), device)
        experts = moved(some, device)
        starts = rows.hashed(self.seed + salt, shape[1], experts, 0 * experts) & 0xFFFF
        at = (starts[:, None] + torch.arange(shape[0], dtype=torch.int32, device=device)[:, None]) % len(codes)
        return table.index_select(0, at.flatten()).view(at.shape)

    def _scaled(self, codes: Tensor, geometry: Geometry, some: Ints, projection: int) -> Stored:
        """Scales are powers of two in every other expert. In the rest down's use all their bits, and in half of those
        so do the first projection's, whose values then pass the activation less sharply."""
        format, device = QUANTISED_FORMATS[geometry.format], codes.device
        grid = format.grid(*codes.shape[1:])
        scales = (1 << levels(self.seed + projection, geometry.experts, some, grid, device)).float()
        full = moved(some % 2 == 1 if projection else some % 4 == 3, device)[:, None]
        experts = moved(some, device)
        fractions = 1 + (rows.hashed(self.seed + 2, math.prod(grid), experts, 0 * experts) & 0xFFFF) * full / 65537
        scales *= fractions.view(scales.shape)
        base = np.ldexp(1 / power_below(format.element.largest), self.exponents[some, projection]).astype(np.float32)
        codes = packed(format.element, codes)
        if not format.global_scale:
            return Stored(codes, stored_scales(format, scales * moved(base, device)[:, None, None]))
        # The blocks' scales go through E4M3's normal range, and the global ones make up for it. Up's is the smaller.
        # Subnormal ones have a batch to themselves: Marlin lifts a layer's scales together, and flushes what stays low.
        shift = np.ldexp(np.float32(1), np.full_like(some, -9) if self.subnormal else some * 5 % 13 - 6)
        global_scales = moved(base / shift, device)[:, None] * fractions[:, -1:]
        if not projection:
            global_scales = global_scales * moved(np.array([1, 0.5], np.float32)[: halves(geometry)], device)
        scales = stored_scales(format, scales * moved(shift, device)[:, None, None])
        return Stored(codes, scales, global_scales.flatten() if projection else global_scales)


def every_code_batch(spec: InputSpec, routes: Routes, alike: bool = False, subnormal: bool = False) -> ExpertBatch:
    """With `alike` all experts suit an x of 1 and give outputs of one size, for a block, which weighs every slot."""
    geometry, rng, curves = spec.geometry, np.random.default_rng([spec.seed, 43]), formula(spec.geometry)
    (tokens, slots), experts, hidden = routes.ids.shape, geometry.experts, geometry.hidden
    exponents = np.stack([np.resize(rng.permutation(_LARGEST_WEIGHTS), experts) for _ in range(2)], axis=1)
    opens = rng.permuted(np.tile(np.arange(max(hidden, geometry.intermediate)), (experts, 1)), axis=1)
    live = np.arange(slots) == rng.integers(0, slots, (tokens, 1))
    # x suits the scales of the slot that counts: it saturates the gate where that is exact, or keeps inside the bends.
    gate = SATURATED if passes_anchors(curves) else power_below(curves.gate.bend) * 2.0 ** (2 - LEVELS)
    if alike:
        exponents[:] = math.log2(gate), -6
    sizes = np.ldexp(gate, -exponents[routes.ids[live], 0]) * (np.arange(tokens) % 13 != 12)
    column = np.resize(rng.permutation(hidden), tokens)
    size_of, column_of = rows.anywhere(torch.from_numpy(sizes).bfloat16()), rows.anywhere(torch.from_numpy(column))

    def x(numbers: Tensor, slots: Tensor) -> Tensor:
        at = torch.arange(hidden, device=numbers.device) == column_of(numbers.device)[numbers, None]
        return at * size_of(numbers.device)[numbers, None]

    def unstored(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        raise ValueError("these weights exist only as codes and scales")

    return ExpertBatch(
        routes=routes,
        weights=torch.from_numpy(live.astype(np.float32)),
        x=x,
        grad=x,
        experts=unstored,
        gated=geometry.activation.gated,
        encoding=_Codes(spec.seed, exponents, opens[:, :hidden] % geometry.intermediate, subnormal),
        literal=True,
    )
