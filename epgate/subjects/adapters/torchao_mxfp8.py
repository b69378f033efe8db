"""torchao's MXFP8 grouped GEMM, emulated. The routing, the activation and the sum are plain PyTorch."""

from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.adapters.gemm_experts import NOTES, GemmExperts
from epgate.subjects.adapters.outside import import_problem, imported
from epgate.subjects.adapters.sorted_routes import SortedRoutes
from epgate.subjects.kernels.arguments import resolved
from epgate.subjects.protocols import Geometry


def _module() -> Any:
    return imported("torchao.prototype.moe_training.mxfp8_grouped_mm")


class EmulatedMxfp8(GemmExperts):
    """`scaling` names a member of its `ScaleCalculationMode`."""

    formats = ("mxfp8",)
    limits = {"batch_invariant": False}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return import_problem(_module, "torchao")

    def __init__(self, geometry: Geometry, device: torch.device, scaling: str = "rceil") -> None:
        self.geometry, self.device = geometry, resolved(device)
        self.scaling = _module().ScaleCalculationMode(scaling)

    def _product(self, rows: Tensor, codes: Tensor, scales: Tensor, routes: SortedRoutes) -> Tensor:
        # As a trainer it takes BF16 weights, and quantises them again. BF16 holds every MXFP8 value.
        widen = imported("torchao.prototype.mx_formats.mx_tensor").to_dtype
        weight = widen(codes, scales.view(torch.float8_e8m0fnu), codes.dtype, 32, torch.bfloat16)
        out: Tensor = _module()._to_mxfp8_then_scaled_grouped_mm(
            rows,
            weight.mT,
            routes.counts.cumsum(0).int(),
            kernel_preference=_module().KernelPreference.EMULATED,
            scale_calculation_mode=self.scaling,
        )
        return out

    def receipt_notes(self) -> list[str]:
        return [
            f"torchao {version('torchao')}: emulated MXFP8, {self.scaling.value} scales",
            *NOTES,
        ]
