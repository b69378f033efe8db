"""Combines that are right until a tensor is very large, or the call is replayed from a CUDA graph."""

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.protocols import Geometry


class _OnCuda:
    kind = "combine"
    reduction = "canonical_v1"
    limits = {"devices": ["cuda"]}
    features = ("cuda-graph",)

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.edge = 2**31 // geometry.hidden

    def wrapped(self, slot_to_row: Tensor) -> Tensor:
        return torch.where(slot_to_row < 0, slot_to_row, slot_to_row % self.edge)


@fault("large-offsets")
class WrappedOffsets(_OnCuda):
    """Keeps only 31 bits of a row's offset."""

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return canonical_combine_v1(rows, self.wrapped(slot_to_row), weights, admitted=True)


@fault("large-offsets")
class WrappedBackwardOffsets(_OnCuda):
    """Keeps only 31 bits of a row's offset, in the backward pass alone."""

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        out = canonical_combine_v1(rows, self.wrapped(slot_to_row), weights, admitted=True)
        out.data = canonical_combine_v1(rows.detach(), slot_to_row, weights.detach(), admitted=True)
        return out


@fault("large-offsets")
class WrappedStore(_OnCuda):
    """Changes one element of a huge input, as a store whose offset has wrapped would."""

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        if len(rows) > self.edge:
            rows.data[self.edge // 3, 0] = 0
        return canonical_combine_v1(rows, slot_to_row, weights, admitted=True)


@fault("graph-replay")
class RoutingFixedAtCapture(_OnCuda):
    """Plans the routing outside the graph, so every replay follows the warm-up's plan."""

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        if not torch.cuda.is_current_stream_capturing():
            self.plan = slot_to_row.clone()
        return canonical_combine_v1(rows, self.plan, weights, admitted=True)
