"""An exact FP32 fused multiply-add of a BF16 row and an FP32 weight."""

import torch
from torch import Tensor


def add_rounding_once(product: Tensor, total: Tensor) -> Tensor:
    """The FP32 number nearest to `product + total`, ties to even. All three are held in FP64.

    A BF16 number times an FP32 one has 32 significant bits, so `product` is exact. The FP64 sum may not be, and
    rounding it again goes wrong where it has landed on the midpoint of two FP32 numbers. Such a midpoint ends in a
    zero bit, so an inexact sum that does is moved one step toward the true one.
    """
    near = product + total
    from_total = near - product
    lost = (product - (near - from_total)).add_(total - from_total).nan_to_num_(0.0)
    if lost.is_cpu and not lost.any():  # on a GPU, asking would cost more than it saves
        return near.float().double()
    moved = (lost != 0) & (near.view(torch.int64) & 1 == 0)
    return torch.nextafter(near, lost.mul_(torch.inf)).where(moved, near).float().double()
