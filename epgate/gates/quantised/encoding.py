"""Stores a batch's weights in a format. The oracle reads the stored bytes, so an encoding may round as it likes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.chunks import Ints, moved
from epgate.gates.experts.form import halves
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.formats.elements import E4M3, E8M0, INT4, Element
from epgate.oracles.formats.layout import Format, Stored, tiled, untiled
from epgate.subjects.protocols import Geometry

# (the batch's BF16 weights by expert, the geometry, expert ids, a device) -> gate and up, and down
Values = Callable[[Ints, torch.device], tuple[Tensor, Tensor]]
Encoding = Callable[[Values, Geometry, Ints, torch.device], tuple[Stored, Stored]]

LEVELS = 3  # of a scale: INT4 holds no more powers of two


@dataclass(frozen=True)
class Spread:
    """Scales are powers of two, of which no two neighbours have the same level. A block's largest value survives if
    it is a power of two, and in E4M3 so do those down to 2^-14 of it."""

    seed: int = 0

    def __call__(self, values: Values, geometry: Geometry, some: Ints, device: torch.device) -> tuple[Stored, Stored]:
        gate_up, down = values(some, device)
        return self._store(gate_up, geometry, some, 0), self._store(down, geometry, some, 1)

    def scale(self, needed: Tensor, level: Tensor) -> Tensor:
        return _power_above(needed) * (1 << level)

    def _store(self, values: Tensor, geometry: Geometry, some: Ints, projection: int) -> Stored:
        format, device = QUANTISED_FORMATS[geometry.format], values.device
        tiles = tiled(values, format.block)
        amax = tiles.abs().amax(dim=4).amax(dim=2).float()
        apart = not projection and geometry.intermediate % format.block[0] == 0  # gate and up share no block
        parts = amax.view(len(some), halves(geometry) if apart else 1, -1)
        top = parts.amax(dim=2, keepdim=True)
        top = top.masked_fill(top == 0, 1.0)
        # A block of zeros has a scale like the others, so that what is read there by mistake shows.
        needed = parts.where(parts != 0, top).view(amax.shape) / format.element.largest
        scales = self.scale(needed, levels(self.seed + projection, geometry.experts, some, amax.shape[1:], device))
        global_scales = None
        if format.global_scale:
            level = levels(self.seed + 2, geometry.experts, some, (top.shape[1], 1), device)
            global_scales = self.scale(top / (format.element.largest * 64), level)  # the largest scale is 256 at most
            scales = (scales.view(parts.shape) / global_scales).view(amax.shape)
            global_scales = global_scales.flatten() if projection else global_scales[:, :, 0]
        scales = stored_scales(format, scales)
        divisor = format.scales(scales, global_scales).float()[:, :, None, :, None]
        return Stored(nearest(format.element, untiled(tiles / divisor, values.shape)), scales, global_scales)


class Calibrated(Spread):
    """As in a checkpoint: scales use all their bits, codes reach the largest, and neighbours differ by an eighth."""

    def scale(self, needed: Tensor, level: Tensor) -> Tensor:
        return needed * (1 + level / 8)


def levels(seed: int, experts: int, some: Ints, grid: tuple[int, ...], device: torch.device) -> Tensor:
    """int32 [n,R,C] below LEVELS, which changes with every step along experts, rows or columns."""
    by_expert = moved(_walk(seed, 0, experts)[some], device)
    by_row, by_column = (moved(_walk(seed, axis, size), device) for axis, size in enumerate(grid, 1))
    return (by_expert[:, None, None] + by_row[:, None] + by_column) % LEVELS


@lru_cache(64)
def _walk(seed: int, axis: int, length: int) -> np.ndarray:
    steps = np.random.default_rng([seed, 41, axis]).integers(1, LEVELS, length)
    return steps.cumsum().astype(np.int32)


def stored_scales(format: Format, scales: Tensor) -> Tensor:
    """Positive FP32 scales in the format's own type, with NaN kept."""
    if format.scale is E8M0:
        return (_power_above(scales).view(torch.int32) >> 23).clamp(1, 255).to(torch.uint8)
    if isinstance(format.scale, Element):
        return scales.clamp(2.0**-9, E4M3.largest).to(format.scale.dtype)
    return scales.to(format.scale)


def _power_above(values: Tensor) -> Tensor:
    raised = ((values.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return raised.where(~values.isnan(), values)


def nearest(element: Element, values: Tensor) -> Tensor:
    """The packed codes that are nearest to these FP32 values, which are used up."""
    if element is E4M3:  # before torch 2.12 an overflow gives NaN
        return values.clamp_(-E4M3.largest, E4M3.largest).to(E4M3.dtype).contiguous()
    # Both types of 4 bits hold only halves, from -8 to 7.
    steps = values.nan_to_num_(0.0).mul_(1 if element is INT4 else 2).round_().clamp_(-16, 15).add_(16).int()
    return packed(element, _by_step(element, values.device).index_select(0, steps.flatten()).view(steps.shape))


@cache
def _by_step(element: Element, device: torch.device) -> Tensor:
    wanted = torch.arange(-16, 16) / (1 if element is INT4 else 2)
    return (wanted[:, None] - torch.tensor(element.values)).abs().argmin(dim=1).to(device, torch.uint8)


def packed(element: Element, codes: Tensor) -> Tensor:
    """From one uint8 for each code."""
    data = codes if element.bits == 8 else codes[..., 0::2] + 16 * codes[..., 1::2]
    return data.contiguous().view(element.dtype)
