"""What a format is to the oracle: codes, and a scale for each block of them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from epgate.oracles.formats.elements import Element

WHOLE_ROW = 2**31  # as the width of a block or of a group


class Stored(NamedTuple):
    """A stack of n weights, each logically [N,K], as a subject is given it."""

    codes: Tensor
    scales: Tensor
    global_scales: Tensor | None = None  # FP32 [n] or [n,parts], where N is so many equal parts


@dataclass(frozen=True)
class Format:
    element: Element
    block: tuple[int, int]  # the rows and columns that share a scale; the last block of each may be ragged
    scale: Element | torch.dtype
    global_scale: bool = False
    activation_group: int | None = None  # so many activations may be quantised together to E4M3; None: none may be

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        return -(-rows // self.block[0]), -(-columns // self.block[1])

    def scales(self, scales: Tensor, global_scales: Tensor | None = None) -> Tensor:
        """FP64: what each block's codes are multiplied by."""
        found = self.scale.decode(scales) if isinstance(self.scale, Element) else scales.double()
        if global_scales is None:
            return found
        parts = global_scales.double().view(len(found), -1, 1)
        return (found.view(*parts.shape[:2], -1) * parts).view(found.shape)

    def decode(self, stored: Stored) -> Tensor:
        """FP64 [n,N,K], which holds each product of a code and its scales exactly."""
        codes = self.element.decode(stored.codes)
        scales = self.scales(stored.scales, stored.global_scales)[:, :, None, :, None]
        return untiled(tiled(codes, self.block).mul_(scales), codes.shape)


def tiled(values: Tensor, block: tuple[int, int]) -> Tensor:
    """[n,N,K] as [n,R,rows,C,columns], with ragged blocks filled by zeros. It is a view if there are none."""
    count, height, width = values.shape
    rows, columns = min(block[0], height), min(block[1], width)
    if height % rows or width % columns:
        values = pad(values, (0, -width % columns, 0, -height % rows))
    return values.reshape(count, values.shape[1] // rows, rows, values.shape[2] // columns, columns)


def untiled(tiles: Tensor, shape: torch.Size) -> Tensor:
    return tiles.flatten(3).flatten(1, 2)[:, : shape[1], : shape[2]]
