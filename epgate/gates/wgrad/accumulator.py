"""A persistent FP32 gradient buffer as an optimizer holds it: not zero, and between guard bands."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import Checker, axes
from epgate.gates.core.chunks import Ints, chunks, rows_a_chunk
from epgate.gates.core.memory import Guarded

START = 2**21  # no starting value is more units than this, which leaves FP32 room to add exactly
ROOM = 3 * START  # units that may be added to one element; with the start, 23 bits


class Accumulator(Guarded):
    """Starts as odd multiples of `unit` that need up to 21 bits, so that narrowing one shows. It may go by row."""

    def __init__(self, shape: Sequence[int], unit: Tensor | float, seed: int, device: torch.device) -> None:
        super().__init__(shape, torch.float32, device)
        rng, self._unit = np.random.default_rng([seed, 18]), unit
        # One term an axis: a buffer of gigabytes is filled and checked without a copy.
        self._terms = [torch.from_numpy(2 * rng.integers(-START // 8, START // 8, size) + 1).float() for size in shape]
        for experts in self._chunks():
            self.tensor[experts] = self.start(experts, device)

    def start(self, experts: slice | Ints, device: torch.device) -> Tensor:
        first, second, third = (term.to(device) for term in self._terms)
        unit = self._unit.to(device) if isinstance(self._unit, Tensor) else self._unit
        return (first[experts][:, None, None] + second[:, None] + third).mul_(unit)

    def take_away_start(self, values: Tensor) -> None:
        """Leave in `values`, which began as this buffer did, what has been added since."""
        for experts in self._chunks():
            values[experts] -= self.start(experts, values.device)

    def check_intact(self, check: Checker, what: str) -> None:
        changed, where = f"{what}, written before the refusal,", axes("expert", "row", "column")
        check.rows("backward", changed, self.tensor, self.start, where, explain=lambda *_: "")
        self.check(check, "backward", what)

    def _chunks(self) -> Iterator[slice]:
        return chunks(len(self.tensor), rows_a_chunk(self.tensor.shape[1:].numel(), self.tensor.device))
