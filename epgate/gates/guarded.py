"""A tensor between guard bands, so that a read past either end finds NaN and a write there is seen."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from epgate.gates.core.check import Checker, axes

_STEP = 256  # elements; keeps the tensor as well aligned as a fresh one
_WIDEST = 2**18


class Guarded:
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        # Room for one more slice on each side, as index -1 or one past the end would touch.
        self._band = min(_WIDEST, (prod(shape[1:]) // _STEP + 1) * _STEP)
        self._whole = torch.empty(prod(shape) + 2 * self._band, dtype=dtype, device=device)
        # A finite band would hide a stray read, and a NaN one a stray addition.
        self._fill = float("nan") if dtype == torch.bfloat16 else -0.0
        for band in self._bands():
            band.fill_(self._fill)
        self.tensor = self._whole[self._band : -self._band].view(*shape).detach()

    @classmethod
    def copy_of(cls, values: Tensor, device: torch.device) -> "Guarded":
        guarded = cls(values.shape, values.dtype, device)
        guarded.tensor.copy_(values)
        return guarded

    def _bands(self) -> tuple[Tensor, Tensor]:
        return self._whole[: self._band], self._whole[-self._band :]

    def check(self, check: Checker, stage: str, what: str) -> None:
        want = torch.full((self._band,), self._fill, dtype=self._whole.dtype)
        for side, band in zip(("before", "after"), self._bands(), strict=True):
            check.bits(stage, f"a write outside {what}: the guard band {side} it", band, want, axes("element"))
