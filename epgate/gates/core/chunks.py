"""Inputs, oracles and comparisons work on a chunk of rows at a time, so their memory does not grow with a case."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

Ints = NDArray[np.int64]
CPU = torch.device("cpu")

# Elements. On the CPU a chunk should stay in the cache; on a GPU it should outlast its kernel's launch.
CHUNK = {"cpu": 2**20, "cuda": 2**24}


def rows_a_chunk(width: int, device: torch.device) -> int:
    return max(1, CHUNK[device.type] // max(width, 1))


def chunks(count: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, count)) for first in range(0, count, step))
