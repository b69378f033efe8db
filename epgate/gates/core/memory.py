"""Memory that shows a stray access: guard bands round a tensor, and NaN in what the allocator hands out next."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from math import prod

import torch

from epgate.gates.core.check import NAN, Checker, axes

_STEP = 256  # elements; keeps the tensor as well aligned as a fresh one
_WIDEST = 2**18
_MOST_TRIPLED = 2**27  # elements
_MOST_CACHED = 2**30  # bytes
# Outside torch's CUDA allocator these come as plain RuntimeErrors: from its CPU one, the driver and cuBLAS.
_NO_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class Guarded:
    """A tensor between guard bands, so that a read past either end finds NaN and a write there is seen."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        # Room for one more slice on each side, as index -1 or one past the end would touch.
        self._band = min(_WIDEST, (prod(shape[1:]) // _STEP + 1) * _STEP)
        self._whole = torch.empty(prod(shape) + 2 * self._band, dtype=dtype, device=device)
        # A finite band would hide a stray read, and a NaN one a stray addition.
        self._fill = NAN if dtype == torch.bfloat16 else -0.0
        self._bands = self._whole[: self._band].fill_(self._fill), self._whole[-self._band :].fill_(self._fill)
        self.tensor = self._whole[self._band : -self._band].view(*shape).detach()

    def check(self, check: Checker, stage: str, what: str) -> None:
        want = self._whole.new_full((self._band,), self._fill)
        for side, band in zip(("before", "after"), self._bands, strict=True):
            check.bits(stage, f"a write outside {what}: the guard band {side} it", band, want, axes("element"))


def dirty_free_memory(device: torch.device, *sizes: int) -> None:
    """Leave NaN in blocks for results of these many BF16 or FP32 elements, for the allocator to hand out next."""
    if device.type == "cpu":
        return  # the rank's allocator already hands out nothing but NaN
    lengths = [n * size for size in sizes for n in ((1, 1, 2) if size <= _MOST_TRIPLED else (1,))]
    blocks = []
    with suppress(torch.OutOfMemoryError):  # what does not fit now is no block that a result could take
        for length in lengths:
            blocks.append(torch.full((length,), -1, dtype=torch.int16, device=device))


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)
    return named or isinstance(error, torch.OutOfMemoryError | MemoryError)


def release_cached_memory(device: torch.device) -> None:
    """Ranks may share a GPU, and the next case may load another rank most."""
    if device.type == "cuda" and torch.cuda.memory_reserved(device) > _MOST_CACHED:
        gc.collect()
        torch.cuda.empty_cache()
