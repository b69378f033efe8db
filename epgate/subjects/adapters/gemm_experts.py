"""Quantised SwiGLU experts round a library that has only the grouped GEMM."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import silu

from epgate.subjects.adapters.expert_arguments import CHECKS_NOTE, require_experts, require_tokens
from epgate.subjects.adapters.sorted_routes import SortedRoutes
from epgate.subjects.protocols import Geometry

NOTES = ("the adapter, not the library, sorts the routes, applies the activation and sums the slots", CHECKS_NOTE)


class GemmExperts(ABC):
    kind = "experts"
    reduction = "fp32_products"
    geometry: Geometry
    device: torch.device

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor
    ) -> Tensor:
        geometry = self.geometry
        require_tokens(geometry, self.device, x, expert_ids, weights, range(-1, geometry.experts))
        require_experts(geometry, self.device, geometry.experts, w_gate_up=w_gate_up, w_down=w_down, **more)
        routes = SortedRoutes(expert_ids, geometry.experts)
        if not len(routes.tokens):
            return torch.zeros_like(x)
        gate, up = self._product(x[routes.tokens], w_gate_up, more["s_gate_up"], routes).float().chunk(2, dim=1)
        return routes.summed(self._product((silu(gate) * up).bfloat16(), w_down, more["s_down"], routes), weights)

    @abstractmethod
    def _product(self, rows: Tensor, codes: Tensor, scales: Tensor, routes: SortedRoutes) -> Tensor:
        """BF16 rows, sorted by expert, each times its expert's weight."""
