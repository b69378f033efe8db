"""A persistent FP32 gradient buffer as an optimizer holds it: not zero, and between guard bands."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import Checker, axes
from epgate.gates.guarded import Guarded

START = 2**21  # no starting value is more units than this, which leaves FP32 room to add exactly
ROOM = 3 * START  # units that may be added to one element; with the start, 23 bits
_CHUNK = 2**22


class Accumulator(Guarded):
    """Starts as odd multiples of `unit` that need up to 21 bits, so that narrowing one shows."""

    def __init__(self, shape: Sequence[int], unit: float, seed: int, device: torch.device) -> None:
        super().__init__(shape, torch.float32, device)
        rng, self._unit = np.random.default_rng([seed, 18]), unit
        # One term an axis: a buffer of gigabytes is filled and checked without a copy.
        self._terms = [torch.from_numpy(2 * rng.integers(-START // 8, START // 8, size) + 1).float() for size in shape]
        for experts in self.chunks():
            self.tensor[experts] = self.start(experts, device)

    def chunks(self) -> Iterator[slice]:
        step = max(1, _CHUNK // max(1, self.tensor[0].numel()))
        return (slice(first, min(first + step, len(self.tensor))) for first in range(0, len(self.tensor), step))

    def start(self, experts: slice, device: torch.device | str = "cpu") -> Tensor:
        first, second, third = (term.to(device) * self._unit for term in self._terms)
        return first[experts, None, None] + second[:, None] + third

    def take_away_start(self) -> None:
        """Leave what has been added since."""
        for experts in self.chunks():
            self.tensor[experts] -= self.start(experts, self.tensor.device)

    def check_intact(self, check: Checker, what: str) -> None:
        for experts in self.chunks():
            changed = f"{what}, written before the refusal,"
            check.bits("backward", changed, self.tensor[experts], self.start(experts), axes("expert", "row", "column"))
        self.check(check, "backward", what)
