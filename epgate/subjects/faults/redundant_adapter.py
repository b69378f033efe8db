"""Faults in what a redundant-expert adapter computes and what it refuses."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.redundant import Dispatched
from epgate.subjects.redundant import swiglu
from epgate.subjects.redundant.adapter import Batch, Layer
from epgate.subjects.redundant.buffer import Expert, Layout, Rows
from epgate.subjects.redundant.subject import RedundantExperts


@fault("swiglu")
class GeluForSilu(RedundantExperts):
    """Gates with x·sigmoid(2x), which is close to GELU, in place of SiLU."""

    def experts_forward(self, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        # x·sigmoid(2x) is silu(2x) / 2.
        steeper: Rows = [row and Expert(row.gate * 2, row.up / 2, row.down) for row in layer.storage.weights]
        return swiglu.forward(rows, layout.cu_seqlens, steeper, self.buffer.padding)


@fault("arithmetic")
class NarrowsRouteWeights(RedundantExperts):
    """Casts the routing weights to BF16 before it multiplies."""

    def dispatch(self, layer: Layer, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Dispatched:
        return super().dispatch(layer, x, expert_ids, weights.bfloat16().to(weights.dtype))


@fault("payload")
class PrefetchesByAdding(RedundantExperts):
    """Adds each copy onto a zeroed slot, which loses the sign of zero and the payload of NaN."""

    def fetch(self, layer: Layer, layout: Layout) -> None:
        super().fetch(layer, layout)
        for slot in layer.storage.weights[self.geometry.experts :]:
            for part in slot or ():
                part.add_(0.0)


@fault("boundaries")
class OneTileAGroup(RedundantExperts):
    """Computes at most 256 rows of a group."""

    def experts_forward(self, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        out = super().experts_forward(rows, layer, layout)
        for start, end in zip([0, *layout.cu_seqlens], layout.cu_seqlens, strict=False):
            out[start + 256 : end] = 0
        return out


@fault("invariance")
class RoundsBusyGroupsTwice(RedundantExperts):
    """Splits the down projection of a large group in two, and rounds each half."""

    def experts_forward(self, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        out, halves = super().experts_forward(rows, layer, layout), []
        for parity in range(2):
            mask = torch.arange(self.geometry.intermediate, device=rows.device) % 2 == parity
            half: Rows = [row and row._replace(down=row.down * mask) for row in layer.storage.weights]
            halves.append(swiglu.forward(rows, layout.cu_seqlens, half, self.buffer.padding))
        for start, end in zip([0, *layout.cu_seqlens], layout.cu_seqlens, strict=False):
            if end - start > 32:
                out[start:end] = halves[0][start:end] + halves[1][start:end]
        return out


@fault("rerun")
class ChannelsInArrivalOrder(RedundantExperts):
    """Sums the down projection in an order that changes from call to call, as atomic additions do."""

    def experts_forward(self, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        at = torch.randperm(self.geometry.intermediate, device=rows.device)
        mixed: Rows = [row and Expert(row.gate[at], row.up[at], row.down[:, at]) for row in layer.storage.weights]
        return swiglu.forward(rows, layout.cu_seqlens, mixed, self.buffer.padding)


@fault("microbatches")
class BackwardOnlyFromEitherEnd(RedundantExperts):
    """Prefetches again for the backward pass of its oldest and its latest forward pass, and of none between."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._waiting: list[Layout] = []

    def experts_forward(self, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        self._waiting.append(layout)
        return super().experts_forward(rows, layer, layout)

    def experts_backward(self, grad: Tensor, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        if layout is not self._waiting[0] and layout is not self._waiting[-1]:
            self._resident = layout
        self._waiting = [other for other in self._waiting if other is not layout]
        return super().experts_backward(grad, rows, layer, layout)


@fault("sequence")
class SlotTagWraps(RedundantExperts):
    """Marks filled slots with a 6-bit step number, and takes them for fresh once that wraps."""

    _steps = 0

    def fetch(self, layer: Layer, layout: Layout) -> None:
        self._steps += 1
        if self._steps <= 64:
            super().fetch(layer, layout)
        self._resident = layout


@fault("shapes")
class ReshapesRouteWeights(RedundantExperts):
    """Reshapes the routing weights, and so takes transposed ones."""

    def dispatch(self, layer: Layer, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Dispatched:
        return super().dispatch(layer, x, expert_ids, weights.reshape(-1, self.geometry.top_k))


@fault("weight-contract")
class IgnoresLayout(RedundantExperts):
    """Takes CUTLASS's [Up, Gate] weights for [Gate, Up]."""

    def load(self, w_gate_up: Tensor, w_down: Tensor, layout: str = "gate_up", **traits: Any) -> Layer:
        return super().load(w_gate_up, w_down, **traits)


@fault("right-or-refused")
class ServesStaleWeights(RedundantExperts):
    """Keeps computing with its cached copies after the weights change in place."""

    def load(self, w_gate_up: Tensor, w_down: Tensor, **traits: Any) -> Layer:
        return replace(super().load(w_gate_up, w_down, **traits), w_gate_up=w_gate_up.clone(), w_down=w_down.clone())


@fault("right-or-refused")
class OverlapsTwoBatches(RedundantExperts):
    """Takes a second batch in flight, whose prefetch overwrites the first one's slots."""

    def dispatch(self, layer: Layer, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Dispatched:
        self._in_flight = lambda: None
        return super().dispatch(layer, x, expert_ids, weights)

    def _check_handle(self, handle: Batch) -> None:
        self._resident = handle.layout
