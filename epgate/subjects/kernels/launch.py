"""Launches a Triton kernel without working out again, on every call, which compiled variant it needs."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


class Launcher:
    """For kernels whose variant depends on their constants alone.

    So each integer argument is typed and not specialised, and each pointer is either not specialised or `aligned`.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(
        self, device: int, programs: int, warps: int, arguments: tuple[Any, ...], *constants: object, **options: object
    ) -> None:
        """`options` go to Triton. With `launch_pdl` the kernel may start early, and must call `gdc_wait` first."""
        if not programs:
            return
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                self(device, programs, warps, arguments, *constants, **options)
        elif compiled := self._compiled.get(key := (device, warps, *constants, *options.items())):
            compiled[programs, 1, 1](*arguments, *constants)
        else:
            # Only an explicit `tl.fma` may fuse.
            launch = self.kernel[(programs,)]
            self._compiled[key] = launch(*arguments, *constants, num_warps=warps, enable_fp_fusion=False, **options)


@cache
def can_start_early(device: int) -> bool:
    """Whether the GPU has programmatic dependent launch, which hides the gap between two kernels."""
    return torch.cuda.get_device_capability(device) >= (9, 0)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and at a multiple of 16 bytes; copied only if it is not."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def blocks(count: int, size: int) -> int:
    return -(-count // size)
