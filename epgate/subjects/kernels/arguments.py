"""The checks on arguments that need no tensor's data."""

import torch
from torch import Tensor


def require(
    name: str, value: object, dtype: torch.dtype, shape: tuple[int | str, ...], device: torch.device | None = None
) -> None:
    """Refuse all but a dense tensor of this dtype and shape on this device. A string in `shape` stands for any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {type(value).__name__}, required a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested, required a dense tensor")
    if value.dtype != dtype:
        raise TypeError(f"{name} is {value.dtype}, required {dtype}")
    sizes = value.shape
    fits = len(sizes) == len(shape)
    for size, wanted in zip(sizes, shape, strict=False):
        fits = fits and (size == wanted or isinstance(wanted, str))
    if not fits:
        raise ValueError(f"{name} has shape {list(sizes)}, required [{', '.join(map(str, shape))}]")
    if device is None:
        if not (value.is_cuda or value.is_cpu):
            raise ValueError(f"{name} is on {value.device}, required the CPU or a CUDA device")
    elif value.device != device:
        raise ValueError(f"{name} is on {value.device}, required {device}")


def require_even_share(experts: int, world: int) -> None:
    if experts < 1 or experts % world:
        raise ValueError(f"{experts} experts cannot be shared evenly among {world} ranks")


def resolved(device: torch.device | str) -> torch.device:
    """The device as tensors report it: "cuda" becomes "cuda:0"."""
    return torch.empty(0, device=device).device
