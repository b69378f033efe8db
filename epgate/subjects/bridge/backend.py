"""Chooses between native code and PyTorch for one device, and remembers what ran."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.bridge.build import library


class Backend:
    """Holds the compiled functions. They take tensors, and apache-tvm-ffi describes each anew on every call."""

    def __init__(self, device: torch.device, native: bool = True) -> None:
        self.device = device
        self._ran: set[tuple[str, str]] = set()
        module, about = library_for(device) if native else (None, "native code is switched off")
        self.native = f"native, on {about}"
        self.fallback = f"PyTorch fallback ({about})" if module is None else "PyTorch"
        # These two return their results' memory, or the reason to fall back.
        self.route: Callable[..., Tensor | str] = (lambda *_: about) if module is None else module.route
        self.gated: Callable[..., Tensor | str] = self.route if module is None else module.gated
        self.grouped_rows: Any = None if module is None else module.grouped_rows
        # On the CPU these two are PyTorch's either way.
        gpu = module if device.type == "cuda" else None
        self.grouped_weight: Any = None if gpu is None else gpu.grouped_weight
        self.swiglu_backward: Any = None if gpu is None else gpu.swiglu_backward

    def ran(self, step: str, path: str) -> None:
        self._ran.add((step, path))

    @property
    def notes(self) -> list[str]:
        return [f"{step}: {path}" for step, path in sorted(self._ran)]


def library_for(device: torch.device) -> tuple[Any, str]:
    """As `library`, for a device that the native code may not support."""
    if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0)):
        return None, "the native kernels need a Hopper GPU"
    return library(device.type)
