"""Inputs, oracles and comparisons work on a chunk of rows at a time, so their memory does not grow with a case."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int64]
CPU = torch.device("cpu")

# Elements. On the CPU a chunk should stay in the cache; on a GPU it should outlast its kernel's launch.
CHUNK = {"cpu": 2**20, "cuda": 2**24}
WEIGHT_CHUNK = {"cpu": 2**20, "cuda": 2**27}  # an expert takes hundreds of launches, so several go together


def rows_a_chunk(width: int, device: torch.device) -> int:
    return max(1, CHUNK[device.type] // max(width, 1))


def experts_a_chunk(size: int, device: torch.device) -> int:
    return max(1, WEIGHT_CHUNK[device.type] // size)


def chunks(count: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def moved(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Host values on the device, without waiting for it: where ranks share a GPU, a wait lasts all their turns."""
    tensor = torch.as_tensor(values)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def pick(rows: Tensor, at: Ints) -> Tensor:
    """`rows[at]` for ascending numbers, with no copy where they follow one another."""
    return rows[at[0] : at[-1] + 1] if at[-1] - at[0] == len(at) - 1 else rows[moved(at, rows.device)]
