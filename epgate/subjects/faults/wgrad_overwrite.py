"""A `wgrad` subject that can also overwrite its buffer, and faults in that mode."""

import torch
from torch import Tensor

from epgate.subjects.faults import fault, sound
from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import Geometry


@sound
class WgradWithBeta:
    """Overwrites with a GEMM whose beta is 0, and adds with one whose beta is 1."""

    kind = "wgrad"
    features = ("overwrite",)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.shape = geometry.experts, geometry.hidden, geometry.intermediate

    def accumulate(
        self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor, overwrite: bool = False
    ) -> None:
        require("out", out, torch.float32, self.shape)
        ends = offsets.tolist()
        for matrix, start, end in zip(out, [0, *ends], ends, strict=False):
            self.write(matrix, grad_rows[start:end].float(), act_rows[start:end].float(), overwrite)

    def write(self, matrix: Tensor, grad: Tensor, act: Tensor, overwrite: bool) -> None:
        matrix.addmm_(grad.T, act, beta=int(not overwrite))


@fault("overwrite")
class WgradKeepsIdleExperts(WgradWithBeta):
    """Launches no GEMM for an expert with no rows, so overwriting leaves its old values."""

    def write(self, matrix: Tensor, grad: Tensor, act: Tensor, overwrite: bool) -> None:
        if len(grad):
            super().write(matrix, grad, act, overwrite)


@fault("overwrite")
class WgradMultipliesByZero(WgradWithBeta):
    """Overwrites by multiplying the old values by 0, which keeps a NaN."""

    def write(self, matrix: Tensor, grad: Tensor, act: Tensor, overwrite: bool) -> None:
        super().write(matrix.mul_(int(not overwrite)), grad, act, overwrite=False)
