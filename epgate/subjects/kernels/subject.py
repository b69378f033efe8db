"""The canonical combine and delivery admission as the subject `canonical-combine`."""

import torch
from torch import Tensor

from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.kernels.delivery import admit_delivery
from epgate.subjects.protocols import Geometry


class CanonicalCombine:
    kind = "combine"
    reduction = "canonical_v1"
    features = ("admission", "canonical-gradients", "cuda-graph")

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry = geometry
        self.device = resolved(device)

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        require("rows", rows, torch.bfloat16, ("N", self.geometry.hidden), self.device)
        require("slot_to_row", slot_to_row, torch.int64, ("T", self.geometry.top_k), self.device)
        # A graph cannot read data on the host, so whoever replays it admits each delivery first.
        capturing = rows.is_cuda and torch.cuda.is_current_stream_capturing()
        return canonical_combine_v1(rows, slot_to_row, weights, admitted=capturing)

    def admit(
        self, labels: Tensor, slot_to_row: Tensor, expert_ids: Tensor, rank: int, sent: Tensor, received: Tensor
    ) -> None:
        admit_delivery(labels, slot_to_row, expert_ids, rank, sent, received)

    def receipt_notes(self) -> list[str]:
        return ["Triton kernels" if self.device.type == "cuda" else "NumPy kernels"]
