"""What bytes a dispatched row must have, for each declared `wire`.

On an FP8 wire, dispatch returns its rows as (data, scales): E4M3 [N,H], and one scale for 128 channels. Scales are
FP32 [N,H/128], or for "fp8_ue8m0" exponent bytes packed four to an int32, first group lowest: [N,H/512].
Here such a row is one string of bytes: the data, then the scales.
"""

from typing import Any, cast

import torch
from torch import Tensor

from epgate.gates.core.chunks import Ints, pick
from epgate.gates.core.context import RankContext
from epgate.oracles import fp8
from epgate.subjects.protocols import ceil_div

_NAN = 0x7F


def encode(wire: str, x: Tensor) -> Tensor:
    """The rows that tokens `x` [n,H] must arrive as."""
    if wire == "bf16":
        return x
    groups = _grouped(x)
    spoilt = ~groups.isfinite().all(dim=2)
    codes, scales = fp8.cast(groups.masked_fill(spoilt[:, :, None], 0.0), power_of_two=wire != "fp8")
    return _joined(codes, fp8.ue8m0(scales) if wire == "fp8_ue8m0" else scales, spoilt, x.shape[1])


def well_formed(context: RankContext, rows: object, count: int, hidden: int) -> bool:
    """Whether what dispatch returned as `rows` has the wire's types and shapes. If not, a mismatch is recorded."""
    wire, check = context.declared.wire, context.check
    if wire == "bf16" and isinstance(rows, tuple) and len(rows) == 2:
        advice = 'If they are FP8 data and scales, declare wire = "fp8", "fp8_pow2" or "fp8_ue8m0"'
        check.fail("dispatch", f"rows is a pair, required a {torch.bfloat16} tensor {[count, hidden]}. {advice}")
        return False
    if wire == "bf16":
        return check.tensor("dispatch", "rows", rows, (count, hidden), torch.bfloat16)
    if not (isinstance(rows, tuple) and len(rows) == 2):
        check.fail("dispatch", f"rows is {type(rows).__name__}; on the wire {wire} it must be a tuple (data, scales)")
        return False
    groups, packed = ceil_div(hidden, fp8.GROUP), wire == "fp8_ue8m0"
    shape, dtype = ((count, ceil_div(groups, 4)), torch.int32) if packed else ((count, groups), torch.float32)
    has_data = check.tensor("dispatch", "the FP8 data", rows[0], (count, hidden), torch.float8_e4m3fn)
    return has_data and check.tensor("dispatch", "the scales", rows[1], shape, dtype)


def arrived(wire: str, rows: Any, at: Ints) -> Tensor:
    """Some of the well-formed `rows`, in `encode`'s form."""
    if wire == "bf16":
        return pick(rows.detach(), at)
    data, packed = pick(rows[0].detach().view(torch.uint8), at), wire == "fp8_ue8m0"
    codes, scales = _grouped(data), pick(rows[1].detach(), at)
    if packed:
        scales = _bytes(scales).flatten(1)[:, : codes.shape[1]]
    spoilt = (codes & _NAN == _NAN).any(dim=2) | (scales == 0xFF if packed else ~scales.isfinite())
    return _joined(codes, scales, spoilt, data.shape[1])


def values(wire: str, rows: Any) -> Tensor:
    """The BF16 [N,H] that an expert makes of well-formed rows."""
    if wire == "bf16":
        return cast(Tensor, rows)
    data, scales = (part.detach() for part in rows)
    if wire == "fp8_ue8m0":
        scales = torch.exp2(_bytes(scales).flatten(1).float() - 127)
    return _decoded(data, scales)


def as_sent(wire: str, x: Tensor) -> Tensor:
    """The `values` that finite tokens `x` must arrive with."""
    if wire == "bf16":
        return x
    codes, scales = fp8.cast(_grouped(x), power_of_two=wire != "fp8")
    return _decoded(codes.flatten(1)[:, : x.shape[1]].view(torch.float8_e4m3fn), scales)


def _grouped(rows: Tensor) -> Tensor:
    groups = ceil_div(rows.shape[1], fp8.GROUP)
    return torch.nn.functional.pad(rows, (0, groups * fp8.GROUP - rows.shape[1])).reshape(len(rows), groups, fp8.GROUP)


def _decoded(data: Tensor, scales: Tensor) -> Tensor:
    return (data.float() * scales.repeat_interleave(fp8.GROUP, dim=1)[:, : data.shape[1]]).bfloat16()


def _bytes(scales: Tensor) -> Tensor:
    """[n,G] -> [n,G,bytes of one]"""
    return scales.new_empty(*scales.shape, 1).copy_(scales[:, :, None]).view(torch.uint8)


def _joined(codes: Tensor, scales: Tensor, spoilt: Tensor, hidden: int) -> Tensor:
    """A group that held NaN or infinity must show one, in its data or its scale. Its other bytes are left open."""
    codes = codes.masked_fill(spoilt[:, :, None], _NAN).flatten(1)[:, :hidden]
    return torch.cat([codes, _bytes(scales).masked_fill(spoilt[:, :, None], 0xFF).flatten(1)], dim=1)
