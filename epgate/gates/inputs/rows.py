"""Rows of values as a function of seed and position: a rank makes only those that it needs, on its device.

Only integer arithmetic and table look-ups are used, which give the same bytes on the CPU and on CUDA.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import NAN
from epgate.gates.core.chunks import CPU, Ints, chunks, moved, rows_a_chunk

# (token numbers [n], slots [n]), both int64 -> BF16 [n,H] on their device
Rows = Callable[[Tensor, Tensor], Tensor]

STAMP = 3  # columns that spell out the token's number, so that no two rows are alike
INFINITY = float("inf")
_CHOICES = 4096  # entries of a table that a hash picks from
_MOST_TABULATED = 2**16  # elements


def rows_at(source: Rows, tokens: Ints, device: torch.device, slots: Ints | None = None) -> Tensor:
    return source(*moved(np.array([tokens, 0 * tokens if slots is None else slots]), device).unbind())


def fill(out: Tensor, source: Rows, tokens: Ints, slots: Ints | None = None) -> Tensor:
    """Write these tokens' rows into `out`, and NaN for a token of -1."""
    for part in chunks(len(tokens), rows_a_chunk(out.shape[1], out.device)):
        some, real = tokens[part], tokens[part] >= 0
        their_slots = None if slots is None else slots[part][real]
        if real.all():
            out[part] = rows_at(source, some, out.device, their_slots)
            continue
        out[part] = NAN
        if real.any():
            out[part][moved(np.flatnonzero(real), out.device)] = rows_at(source, some[real], out.device, their_slots)
    return out


def anywhere(values: Tensor) -> Callable[[torch.device], Tensor]:
    """A table that is copied to each device once."""
    copies: dict[torch.device, Tensor] = {values.device: values}
    return lambda device: copies[device] if device in copies else copies.setdefault(device, values.to(device))


def _worked_out(formula: Callable[..., Any], *numbers: Tensor) -> Tensor:
    """A formula in operators that NumPy and torch share. On the CPU NumPy's calls cost a third of torch's."""
    if numbers[0].is_cpu:
        return torch.from_numpy(formula(*(some.numpy() for some in numbers)))
    found: Tensor = formula(*numbers)
    return found


def _mix(seed: int, first: Any, second: Any = 0) -> Any:
    keys = (first * 1048583 + (second + seed % 2**40 * 8388617)) * 0x2545F4914F6CDD1D
    return ((keys ^ (keys >> 32)) * 0x369DEA0F31A53F85 >> 33) & 0x7FFFFFFF


def mixed(seed: int, *numbers: Tensor) -> Tensor:
    """31 well-mixed bits, as int64, for each number or pair of numbers."""
    return _worked_out(partial(_mix, seed), *numbers)


def _stirred(bits: Any) -> Any:
    bits ^= bits >> 15
    bits *= -0x7B935975
    bits >>= 16
    return bits


@lru_cache(32)
def _column_keys(width: int, device: torch.device) -> Tensor:
    return (mixed(1, torch.arange(width)) | 1).int().to(device)


def hashed(seed: int, width: int, tokens: Tensor, slots: Tensor) -> Tensor:
    """int32 [n,width], of which the low 16 bits are well mixed."""
    keys = _worked_out(lambda *both: _mix(seed, *both)[:, None] | 1, tokens, slots)
    return _worked_out(_stirred, keys.int() * _column_keys(width, tokens.device))


def picked(seed: int, width: int, choices: Tensor) -> Rows:
    """Each element is one of the `choices`, evenly drawn."""
    table = anywhere(choices.bfloat16()[torch.arange(_CHOICES) * len(choices) // _CHOICES])

    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        index = hashed(seed, width, tokens, slots).bitwise_and_(_CHOICES - 1)
        return table(tokens.device).index_select(0, index.view(-1)).view(index.shape)

    return source


def noise(seed: int, width: int) -> Rows:
    """Either sign, over four binades. Tokens differ in scale, from all far below 1 to all far above."""

    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        exponents = _worked_out(lambda tokens: (tokens[:, None] + seed % 5) % 5 * 512 + (117 << 7), tokens)
        bits = hashed(seed, width, tokens, slots).short().bitwise_and_(0x81FF - 2**16)
        return bits.add_(exponents.short()).view(torch.bfloat16)

    return source


def integers(seed: int, width: int, most: int, scale: float = 1.0) -> Rows:
    """Whole numbers of either sign, from 1 to `most` in size, times `scale`."""
    sizes = torch.arange(1, most + 1) * scale
    return picked(seed, width, torch.cat([sizes, -sizes]))


@cache
def _quantiles() -> Tensor:
    return torch.tensor([NormalDist().inv_cdf((at + 0.5) / _CHOICES) for at in range(_CHOICES)])


def normal(seed: int, width: int, deviation: float = 1.0) -> Rows:
    return picked(seed, width, _quantiles() * deviation)


def patterns(width: int) -> Rows:
    """All 65,536 bit patterns in turn, in the columns past the stamp."""

    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        places = tokens[:, None] * (width - STAMP) + torch.arange(width, device=tokens.device)
        return (places * 40503).short().view(torch.bfloat16)

    return source


def table(rows: Tensor) -> Rows:
    """Look rows up in [P,K,H] or [P,H]; token t takes entry t mod P."""
    held = anywhere(rows.bfloat16() if rows.dim() == 3 else rows.bfloat16()[:, None])

    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        entries = held(tokens.device)
        period, k, width = entries.shape
        at = _worked_out(lambda tokens, slots: tokens % max(period, 1) * k + slots % k, tokens, slots)
        return entries.reshape(period * k, width).index_select(0, at)

    return source


def constant(value: float, width: int) -> Rows:
    return table(torch.full((1, width), value))


def renumbered(inner: Rows, numbers: Ints) -> Rows:
    """Token t gets the rows of token `numbers[t]`."""
    lookup = anywhere(torch.from_numpy(numbers))
    return lambda tokens, slots: inner(lookup(tokens.device).index_select(0, tokens), slots)


def tabulated(inner: Rows, count: int, width: int) -> Rows:
    """For rows that go by token alone. A call asks for them several times, so the CPU makes a small world's once."""
    if count * width > _MOST_TABULATED:
        return inner
    whole = cache(lambda: rows_at(inner, np.arange(count), CPU))
    return lambda tokens, slots: whole().index_select(0, tokens) if tokens.is_cpu else inner(tokens, slots)


def either(chosen: Tensor, first: Rows, second: Rows) -> Rows:
    """`first` for the tokens that are `chosen` [G], and `second` for the rest."""
    lookup = anywhere(chosen[:, None])
    return lambda tokens, slots: first(tokens, slots).where(lookup(tokens.device)[tokens], second(tokens, slots))


def scaled(inner: Rows, factors: Tensor) -> Rows:
    """Token t times `factors[t mod P]`."""
    lookup = anywhere(factors.bfloat16()[:, None])
    return lambda tokens, slots: inner(tokens, slots) * lookup(tokens.device)[tokens % max(len(factors), 1)]


def positive(inner: Rows) -> Rows:
    return lambda tokens, slots: inner(tokens, slots).abs()


def one_slot_a_column(inner: Rows, top_k: int) -> Rows:
    """Zero but for one slot in each column; the slots take turns."""

    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        rows = inner(tokens, slots)
        turns = torch.arange(rows.shape[1], device=rows.device) % top_k
        return rows.masked_fill(turns != ((slots - tokens // 2) % top_k)[:, None], 0.0)

    return source


def blanks(inner: Rows) -> Rows:
    """Tokens 1, 2 and 3 are all +0, all -0 and all NaN, which might be taken for padding."""

    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        rows = inner(tokens, slots)
        for token, value in enumerate((0.0, -0.0, NAN), 1):
            rows.masked_fill_((tokens == token)[:, None], value)
        return rows

    return source


def _digits(tokens: Any, places: Any) -> Any:
    return ((tokens[:, None] >> 9 * places) + tokens[:, None] * (places > 0) & 0x1FF) + (126 << 7)


def stamped(inner: Rows) -> Rows:
    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        rows = inner(tokens, slots)
        places = torch.arange(min(STAMP, rows.shape[1]), device=rows.device)
        rows.view(torch.int16)[:, :STAMP] = _worked_out(_digits, tokens, places)
        return rows

    return source


def poisoned(inner: Rows, every: int) -> Rows:
    """Every `every`-th token is NaN and infinities, starting with token 0."""
    poison = anywhere(torch.tensor([NAN, INFINITY, -INFINITY], dtype=torch.bfloat16))

    def source(tokens: Tensor, slots: Tensor) -> Tensor:
        rows = inner(tokens, slots)
        junk = poison(rows.device)[torch.arange(rows.shape[1], device=rows.device) % 3]
        return rows.where((tokens % every != 0)[:, None], junk)

    return source
