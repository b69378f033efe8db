"""Where a weight's gradient goes: into its `main_grad` if it has one, or else back to autograd."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.subjects.bridge.backend import Backend
from epgate.subjects.bridge.gemm import Groups, Mode, Rows, check_output, multiply_weight


@dataclass(frozen=True)
class WeightGradients:
    backend: Backend
    mode: Mode

    def check(self, w_gate_up: Tensor, w_down: Tensor) -> None:
        """Both together, so that a bad `main_grad` is refused before the other is written."""
        self.main_grad("w_gate_up", w_gate_up)
        self.main_grad("w_down", w_down)

    def main_grad(self, name: str, weight: Tensor) -> Tensor | None:
        main_grad: Tensor | None = getattr(weight, "main_grad", None)
        if main_grad is not None:
            check_output(f"{name}.main_grad", main_grad, torch.float32, weight.shape, self.backend.device)
        return main_grad

    def compute(self, name: str, weight: Tensor, left: Rows, right: Rows, groups: Groups) -> Tensor | None:
        """Add to the `main_grad` that the weight has now, or else return the gradient."""
        main_grad = self.main_grad(name, weight)
        out = weight.new_empty(weight.shape) if main_grad is None else main_grad
        multiply_weight(self.backend, left, right, groups, out, self.mode)
        return out if main_grad is None else None
