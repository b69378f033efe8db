"""Dense weights that cancel: each column and channel has a twin of equal value, and weights of opposite sign."""

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.chunks import Ints, moved
from epgate.gates.experts.batch import matrices
from epgate.gates.inputs import rows


class Twins:
    """An axis whose second half repeats its first, rotated so that no period of a tile pairs them too."""

    def __init__(self, size: int, paired: bool, signs: np.ndarray, rng: np.random.Generator) -> None:
        self.size, self.count = size, size // 2 if paired and size > 1 else size
        self.paired, self._turn = self.count < size, int(rng.integers(self.count)) | 1
        self._turn %= self.count
        # An odd size leaves one over, which is a third twin of the first.
        first = np.arange(self.count)
        second = self.count + (first - self._turn) % self.count if self.paired else first
        third = np.where((first == 0) & self.paired & bool(size % 2), size - 1, first)
        self.places = np.stack([first, second, third][: 2 + size % 2], axis=1)
        self.factor = 2 if self.paired and size % 2 == 0 else 1
        opposite = np.where(np.arange(size) < self.count, 1, -1)
        opposite[0] += size % 2
        self.signs = signs
        self._signs, self._opposite = (rows.anywhere(torch.from_numpy(v).bfloat16()) for v in (signs, signs * opposite))

    def spread(self, values: Tensor, axis: int, cancelling: bool = False) -> Tensor:
        """From one value a pair to one a place, with each place's sign."""
        if self.paired:
            spans = (0, self.count), (self._turn, self.count - self._turn), (0, self._turn), (0, self.size % 2)
            values = torch.cat([values.narrow(axis, *span) for span in spans], dim=axis)
        signs = (self._opposite if cancelling else self._signs)(values.device)
        return values.mul_(signs if axis == -1 else signs[:, None])


class Projection:
    """One weight of every expert. It is wired at the pairs of twins (`tall`, `wide`), both [E,n]."""

    def __init__(self, axes: tuple[Twins, Twins], tall: Ints, wide: Ints, values: np.ndarray, step: float, seed: int):
        self._axes, self._wires, self._values = axes, (tall, wide), values * step
        self._noise = rows.picked(seed, axes[1].count, torch.tensor([step, -step]))

    def __call__(self, experts: Ints, device: torch.device, dense: bool) -> Tensor:
        tall, wide = self._axes
        if dense and tall.paired and wide.paired:
            noise = matrices(self._noise, experts, tall.count, wide.count, device)
            out = tall.spread(wide.spread(noise, -1, cancelling=True), -2, cancelling=True)
        else:
            out = torch.zeros(len(experts), tall.size, wide.size, dtype=torch.bfloat16, device=device)
        row, column = (
            tall.places[self._wires[0][experts]][..., None],
            wide.places[self._wires[1][experts]][..., None, :],
        )
        flat = (np.arange(len(experts))[:, None, None, None] * tall.size + row) * wide.size + column
        values = self._values[experts][..., None, None] * tall.signs[row] * wide.signs[column]
        out.view(-1)[moved(flat.ravel(), device)] = moved(values.ravel(), device).bfloat16()
        return out


def random_signs(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return (rng.integers(0, 2, shape, dtype=np.int8) * 2 - 1).astype(np.float32)
