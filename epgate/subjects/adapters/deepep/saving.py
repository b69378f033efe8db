"""Keeps a dispatch's handle for the backward pass, in a way that activation recompute can replace.

A recompute dispatches again, and V2 then delivers in another order. Autograd swaps in the new saved tensors, so a
handle that was merely kept would send the gradients back by the old order.
"""

from copy import copy
from typing import Any

from torch import Tensor


def save(ctx: Any, handle: Any, *tensors: Tensor) -> None:
    # V1's handle is a tuple, and its order never changes.
    parts = {name: part for name, part in getattr(handle, "__dict__", {}).items() if isinstance(part, Tensor)}
    ctx.handle, ctx.parts = handle, list(parts)
    ctx.save_for_backward(*parts.values(), *tensors)


def restore(ctx: Any) -> tuple[Any, ...]:
    """The handle, then the other tensors."""
    saved, handle = ctx.saved_tensors, copy(ctx.handle)
    for name, part in zip(ctx.parts, saved, strict=False):
        setattr(handle, name, part)
    return handle, *saved[len(ctx.parts) :]
