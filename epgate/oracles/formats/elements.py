"""The number types that weights and scales are stored in. Each is read through a table made from its definition."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Element:
    """A code of 8 or 4 bits. Where a word of `dtype` holds several, the first lies at its low end."""

    dtype: torch.dtype
    values: tuple[float, ...]  # by code

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    @property
    def per_word(self) -> int:
        return 8 * self.dtype.itemsize // self.bits

    @cached_property
    def largest(self) -> float:
        return max(value for value in self.values if not math.isnan(value))

    def decode(self, words: Tensor) -> Tensor:
        """FP64, with `per_word` times as many in the last axis."""
        # Every device that torch runs on is little-endian, so the low end of a word is its first byte.
        found = _by_byte(self, words.device).index_select(0, words.contiguous().view(torch.uint8).flatten().int())
        return found.view(*words.shape[:-1], words.shape[-1] * self.per_word)


@cache
def _by_byte(element: Element, device: torch.device) -> Tensor:
    count, shifts = len(element.values), range(0, 8, element.bits)
    table = [[element.values[(byte >> shift) % count] for shift in shifts] for byte in range(256)]
    return torch.tensor(table, dtype=torch.float64, device=device)


def _floats(exponent_bits: int, fraction_bits: int) -> list[float]:
    """Sign, exponent and fraction, with subnormals and no infinity."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    sizes = [
        ((exponent > 0) + fraction / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for fraction in range(steps)
    ]
    return [*sizes, *(-size for size in sizes)]


E4M3 = Element(torch.float8_e4m3fn, tuple(math.nan if abs(value) > 448 else value for value in _floats(4, 3)))
E2M1 = Element(torch.uint8, tuple(_floats(2, 1)))
INT4 = Element(torch.int32, tuple(code - 8.0 for code in range(16)))
E8M0 = Element(torch.uint8, (*(2.0 ** (code - 127) for code in range(255)), math.nan))
