"""An exact FP32 fused multiply-add of a BF16 row and an FP32 weight."""

import torch
from torch import Tensor


def add_rounding_once(product: Tensor, total: Tensor) -> Tensor:
    """The FP32 number nearest to `product + total`, ties to even. All three are held in FP64.

    A BF16 number times an FP32 one has 32 significant bits, so `product` is exact. The FP64 sum may not be, and
    rounding it again goes wrong only where it has landed on the midpoint of two FP32 numbers. There, what the
    sum lost decides the side.
    """
    near = product + total
    result = near.float().double()
    inexact = (near - product != total) | (near - total != product)
    if not inexact.any():
        return result
    inexact &= near.isfinite()
    a, b, near = product[inexact], total[inexact], near[inexact]
    a_is_larger = a.abs() >= b.abs()
    lost = torch.where(a_is_larger, b - (near - a), a - (near - b))
    exponent = torch.frexp(near).exponent.clamp(min=-125).long() - 24
    spacing = ((exponent + 1023) << 52).view(torch.float64)
    below = (near / spacing).floor()
    on_midpoint = near / spacing - below == 0.5
    settled = torch.where(on_midpoint, ((below + (lost > 0)) * spacing).copysign(near), near)
    result[inexact] = settled.float().double()
    return result
