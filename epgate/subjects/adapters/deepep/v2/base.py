"""What the V2 subjects share: their options, their shapes, and compiling those ahead of the cases."""

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from epgate.subjects.adapters.deepep.base import DeepEPSubject
from epgate.subjects.adapters.deepep.v2 import compiling, library
from epgate.subjects.adapters.deepep.v2.link import Link, Mode, Shape, is_one_domain
from epgate.subjects.protocols import Geometry

SMS = 16
LIMITS: dict[str, Any] = {
    "devices": ("cuda",),
    "max_width": 65536,  # a row must fit in shared memory
    "max_top_k": 32,
    "max_local_experts": 256,
    "max_experts": 2048,
}
_LEAST_CAPACITY = 256


def capacity_of(geometry: Geometry) -> int:
    """A power of two, as servers choose it, since each capacity has kernels of its own."""
    return max(_LEAST_CAPACITY, 1 << (geometry.max_tokens - 1).bit_length())


def require_options(flags: dict[str, object], counts: dict[str, object]) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ValueError(f"{name} is {flag!r}, required true or false")
    for name, count in counts.items():
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} is {count!r}, required a whole number from 1")


class V2Subject(DeepEPSubject):
    link: Link

    @classmethod
    def calls(cls, geometry: Geometry, world: int, one_domain: bool, **options: Any) -> tuple[Mode, list[Shape]]:
        """How an instance with these options calls DeepEP."""
        raise NotImplementedError

    @classmethod
    def prepare_for(
        cls, group: dist.ProcessGroup, geometries: Iterable[Geometry], device: torch.device, **options: Any
    ) -> None:
        package = cls.load()
        one_domain = is_one_domain(package, group)
        calls = [cls.calls(geometry, group.size(), one_domain, **options) for geometry in geometries]
        shapes = dict.fromkeys(shape for _, shapes in calls for shape in shapes)
        compiling.compile_shapes(package, group, device, calls[0][0], shapes)

    @property
    def buffer(self) -> Any:
        return self.link.buffer

    @staticmethod
    def load() -> Any:
        return library.load()

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        return library.obstacle(world) if device == "cuda" else "DeepEP runs only on CUDA devices"

    @classmethod
    def subgroups_unavailable(cls, device: str, world: int) -> str | None:
        return None

    def receipt_notes(self) -> list[str]:
        name, mode = library.buffer_class(self.package).__name__, self.link.mode
        notes = [
            f"{self.package.__name__}.{name}, hybrid mode off, {mode.sms} SMs, deterministic={mode.deterministic}, "
            f"cpu_sync={mode.cpu_sync}, overlap={self.overlap}"
        ]
        if self.device.type == "cuda":
            shared = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
            how = ", with several ranks on one GPU (NCCL_MULTI_RANK_GPU_ENABLE)" if shared else ""
            notes.append(f"DeepEP's memory is registered with {library.nccl_name(library.nccl_code())}{how}")
        return notes
