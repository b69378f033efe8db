"""The same values in other layouts. What lies between them is NaN, or for ids a valid but wrong one."""

from collections.abc import Callable

import torch
from torch import Tensor


def _blank(like: Tensor, *shape: int) -> Tensor:
    return like.new_full(shape, float("nan") if like.is_floating_point() else 0)


def _sliced(values: Tensor) -> Tensor:
    return _blank(values, *values.shape[:-1], values.shape[-1] + 16)[..., 8:-8].copy_(values)


def _every_other(values: Tensor) -> Tensor:
    return _blank(values, 2 * len(values), *values.shape[1:])[::2].copy_(values)


def _stored_as(order: Callable[[list[int]], list[int]]) -> Callable[[Tensor], Tensor]:
    def view(values: Tensor) -> Tensor:
        axes = order(list(range(values.dim())))
        stored = values.permute(axes).clone(memory_format=torch.contiguous_format)
        return stored.permute([axes.index(axis) for axis in range(values.dim())])

    return view


def _misaligned(values: Tensor) -> Tensor:
    return _blank(values, values.numel() + 1)[1:].view(values.shape).copy_(values)


VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "a slice of wider rows": _sliced,
    "every other row of a taller tensor": _every_other,
    "stored with its last two axes exchanged": _stored_as(lambda axes: axes[:-2] + axes[-2:][::-1]),
    "stored with its first axis innermost": _stored_as(lambda axes: axes[1:] + axes[:1]),
    "one element off alignment": _misaligned,
}
