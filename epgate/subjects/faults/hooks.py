"""How a fault spoils a backward pass and leaves the forward pass right."""

from collections.abc import Callable

from torch import Tensor


def with_gradient(values: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The same values, whose gradient is changed on its way back."""
    values = values.view_as(values)
    if values.requires_grad:
        values.register_hook(change)
    return values
