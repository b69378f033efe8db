"""Liger's `LigerFusedMoEFunction`, whose layout is epgate's own."""

from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.adapters.expert_arguments import CHECKS_NOTE, require_experts, require_tokens
from epgate.subjects.adapters.outside import cuda_import_problem, imported
from epgate.subjects.kernels.arguments import resolved
from epgate.subjects.protocols import Geometry


def _function() -> Any:
    return imported("liger_kernel.ops.fused_moe").LigerFusedMoEFunction


class Liger:
    kind = "experts"
    limits = {"devices": ("cuda",), "inactive_slots": False}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return cuda_import_problem(device, _function)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry, self.device = geometry, resolved(device)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        require_tokens(self.geometry, self.device, x, expert_ids, weights, range(self.geometry.experts))
        require_experts(self.geometry, self.device, self.geometry.experts, w_gate_up=w_gate_up, w_down=w_down)
        out: Tensor = _function().apply(x, w_gate_up, w_down, expert_ids.int(), weights)
        return out

    def receipt_notes(self) -> list[str]:
        pinned = imported("liger_kernel.ops.fused_moe_kernels")._AUTOTUNE_DISABLED
        tiles = "one configuration of each kernel" if pinned else "the configurations that its autotuner chose"
        return [f"liger-kernel {version('liger-kernel')}: {tiles}", CHECKS_NOTE]
