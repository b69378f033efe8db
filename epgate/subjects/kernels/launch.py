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
        self,
        device: int,
        programs: int,
        warps: int,
        arguments: tuple[Any, ...],
        *constants: object,
        early: bool = False,
    ) -> None:
        """With `early` the kernel may start before the previous one ends, and must call `gdc_wait` first."""
        if not programs:
            return
        # A small kernel takes less time than Python does, so these are the calls under torch's and Triton's wrappers.
        if device != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                self(device, programs, warps, arguments, *constants, early=early)
        elif ready := self._compiled.get(key := (device, warps, early, constants)):
            ready[0](programs, 1, 1, torch._C._cuda_getCurrentRawStream(device), *ready[1], *arguments, *constants)
        else:
            # Only an explicit `tl.fma` may fuse.
            options = {"num_warps": warps, "enable_fp_fusion": False, **({"launch_pdl": True} if early else {})}
            compiled = self.kernel[(programs,)](*arguments, *constants, **options)
            # The three are a profiler's metadata and hooks.
            self._compiled[key] = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


@cache
def can_start_early(device: int) -> bool:
    """Whether the GPU has programmatic dependent launch, which hides the gap between two kernels."""
    return torch.cuda.get_device_capability(device) >= (9, 0)


def aligned(tensor: Tensor) -> Tensor:
    """Contiguous and at a multiple of 16 bytes; copied only if it is not."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
