"""E8M0 scales, four to an int32 carrier word. A word is the same memory read another way: nothing is converted."""

import sys

import torch
from torch import Tensor

from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import ceil_div

CHANNELS = 32  # that one scale covers
TILE_ROWS, TILE_BYTES = 128, 512


def pack_scales(scales: Tensor) -> Tensor:
    """uint8 or float8_e8m0fnu [N,G] -> int32 [N,G/4]. Group 4j+b is bits 8b to 8b+7 of word j."""
    scales = _as_bytes(scales)
    require("scales", scales, torch.uint8, ("N", "G"))
    rows, groups = scales.shape
    if groups % 4 or not groups:
        raise ValueError(f"a row has {groups} scales, required a positive multiple of 4: carrier words are not padded")
    flat = _flat(scales)
    if flat.storage_offset() % 4 or flat.data_ptr() % 4:
        flat = flat.clone()
    return flat.view(torch.int32).view(rows, groups // 4)


def unpack_scales(words: Tensor) -> Tensor:
    """int32 [N,G/4] -> uint8 [N,G]."""
    require("words", words, torch.int32, ("N", "G/4"))
    return _flat(words).view(torch.uint8).view(words.shape[0], 4 * words.shape[1])


def scale_bytes(scales: Tensor, rows: int, hidden: int, device: torch.device) -> Tensor:
    """uint8 [N,G] for G = ceil(H/32), from carrier words, from bytes, or from the low bytes of int32 [N,G]."""
    scales, groups = _as_bytes(scales), ceil_div(hidden, CHANNELS)
    wide = isinstance(scales, Tensor) and scales.dtype == torch.int32
    require("scales", scales, torch.int32 if wide else torch.uint8, (rows, "G"), device)
    width = scales.shape[1]
    if width == groups:
        return unpack_scales(scales)[:, ::4] if wide else scales
    if wide and 4 * width == groups:
        return unpack_scales(scales)
    words = "" if groups % 4 else f", or {groups // 4} int32 carrier words"
    raise ValueError(f"scales is {scales.dtype} with {width} columns; {hidden} channels need {groups} scales{words}")


def scaled_rows(codes: Tensor, scales: Tensor) -> Tensor:
    """E4M3 [N,H] times its scale bytes [N,G], as BF16. That is exact unless it leaves BF16's normal range."""
    factors = scales.view(torch.float8_e8m0fnu).float().repeat_interleave(CHANNELS, dim=1)
    return (codes.float() * factors[:, : codes.shape[1]]).bfloat16()


def tile_scales(scales: Tensor, gather: Tensor) -> Tensor:
    """The bytes of rows `gather` as block-scaled GEMMs read them: uint8 [ceil(P/128), ceil(G/4), 512]."""
    rows, groups = len(gather), scales.shape[1]
    tiles, words = ceil_div(rows, TILE_ROWS), ceil_div(groups, 4)
    table = scales.index_select(0, gather)
    if table.shape != (tiles * TILE_ROWS, 4 * words):
        table = torch.nn.functional.pad(table, (0, 4 * words - groups, 0, tiles * TILE_ROWS - rows), value=1)
    by_word = _flat(table).view(torch.int32).view(tiles, 4, 32, words).permute(0, 3, 2, 1)
    return _flat(by_word).view(torch.uint8).view(tiles, words, TILE_BYTES)


def _as_bytes(scales: Tensor) -> Tensor:
    return scales.view(torch.uint8) if getattr(scales, "dtype", None) == torch.float8_e8m0fnu else scales


def _flat(tensor: Tensor) -> Tensor:
    """With stride 1 even where there is one element or none, which a view as another size of element needs."""
    if sys.byteorder != "little":
        raise NotImplementedError("carrier words are defined on little-endian hosts only")
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))
