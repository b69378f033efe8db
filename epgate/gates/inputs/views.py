"""The same values in other layouts and at old addresses. Between them lies NaN, or a valid but wrong id."""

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
    "as a slice of wider rows": _sliced,
    "as every other row of a taller tensor": _every_other,
    "stored with its last two axes exchanged": _stored_as(lambda axes: axes[:-2] + axes[-2:][::-1]),
    "stored with its first axis innermost": _stored_as(lambda axes: axes[1:] + axes[:1]),
    "one element off alignment": _misaligned,
}


class Refilled:
    """Hands out the same tensors at the same addresses again and again, as a serving loop or an optimizer does.

    They are written through `.data`, like the inputs of a graph replay, so no version counter moves.
    """

    def __init__(self) -> None:
        self._storage: dict[str, Tensor] = {}
        self._views: dict[tuple[str, torch.Size], Tensor] = {}

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return tensor  # it has a history, which a copy would lose
        if name not in self._storage or len(self._storage[name]) < tensor.numel():
            self._storage[name] = _blank(tensor, 2 * tensor.numel())
        view = self._storage[name][: tensor.numel()].view(tensor.shape).detach()
        view = self._views.setdefault((name, tensor.shape), view)
        view.data.copy_(tensor)
        return view
