"""What a tensor held at one moment, kept without waiting for the device and without doubling a large tensor."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.chunks import chunks, rows_a_chunk

_INTEGER = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_COPIED = 2**21  # elements


def raw(tensor: Tensor) -> Tensor:
    """The same bytes as integers, so that NaN equals itself and -0 differs from +0."""
    return tensor.view(_INTEGER[tensor.element_size()])


@lru_cache(16)
def _factors(width: int, device: torch.device) -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, width, np.int64) | 1).to(device)


def fingerprints(rows: Tensor) -> Tensor:
    """int64 [n] for [n,m]: each row's words times odd constants, summed modulo 2^64. A row of +0 gives 0.

    A change to one word always changes it, and any other change does with a probability above 1 - 2^-32.
    """
    found = torch.empty(len(rows), dtype=torch.int64, device=rows.device)
    width = rows.shape[1] * rows.element_size()
    word = next(size for size in (4, 2, 1) if width % size == 0)
    for part in chunks(len(rows), rows_a_chunk(rows.shape[1], rows.device)):
        values = raw(rows[part]).reshape(-1)
        if values.stride(0) != 1 or values.storage_offset() * values.element_size() % word:
            values = values.clone(memory_format=torch.contiguous_format)
        words = values.view(_INTEGER[word]).view(-1, width // word)
        torch.sum(words * _factors(width // word, rows.device), dim=1, out=found[part])
    return found


class Snapshot:
    """A copy of a small tensor's bits, or the fingerprints of a large one's rows."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.is_copy = tensor.numel() <= _MOST_COPIED or tensor.dim() < 2
        self.content = raw(tensor).clone() if self.is_copy else fingerprints(tensor.detach().flatten(0, -2))

    def to_bytes(self) -> bytes:
        return self.content.cpu().contiguous().numpy().tobytes()
