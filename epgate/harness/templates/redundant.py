"""Redundant experts, in MoonEP's contract. Each method calls epgate's own: replace them one by one with yours."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.redundant.subject import RedundantExperts


class MyRedundant:
    """Physical group g computes with physical row g: rows below E are the experts, and row E+b is spare slot b."""

    kind = "redundant"
    reduction = "canonical_v1"  # how it sums a token's slots; outputs are held to that, bit for bit

    def __init__(self, group: dist.ProcessGroup, geometry: Any, device: torch.device, slots: int | None = None) -> None:
        self.inner = RedundantExperts(group, geometry, device, slots=slots)

    @property
    def buffer(self) -> Any:
        """The object whose `destroy()` is called by `close()`."""
        return self.inner.buffer

    def load(self, w_gate_up: Tensor, w_down: Tensor) -> Any:
        """This rank's L experts, [L,2I,H] with the gate first and [L,H,I] -> a layer."""
        return self.inner.load(w_gate_up, w_down)

    def weight_rows(self, layer: Any) -> Any:
        """E+B views of (gate, up, down), with None for another rank's expert that this one lacks."""
        return self.inner.weight_rows(layer)

    def grad_rows(self, layer: Any) -> Any:
        """The same for FP32 gradients. Backward adds to the home rows, and leaves the slots zero."""
        return self.inner.grad_rows(layer)

    def dispatch(self, layer: Any, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Any:
        """-> rows [N,H] by group, int32 end offsets [E+B], int32 `experts_to_copy` [B], and a handle."""
        return self.inner.dispatch(layer, x, expert_ids, weights)

    def prefetch(self, handle: Any) -> None:
        """Copies expert `experts_to_copy[b]` into row E+b, unless it is -1."""
        self.inner.prefetch(handle)

    def compute(self, rows: Tensor, handle: Any) -> Tensor:
        """Unweighted SwiGLU, [N,H] -> [N,H]."""
        return self.inner.compute(rows, handle)

    def combine(self, rows: Tensor, handle: Any) -> Tensor:
        """[N,H] -> [T,H], weights applied."""
        return self.inner.combine(rows, handle)

    def close(self) -> None:
        self.inner.close()
