"""Experts that a CUDA graph can capture, and faults that build something of the warm-up call into the graph."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import silu

from epgate.subjects.faults import fault, sound
from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import Geometry


def _capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


@sound
class EveryExpertMasked:
    """Runs every expert on every token and keeps what was routed, so that the host never reads an id."""

    kind = "experts"
    features = ("cuda-graph",)
    limits = {"backward": False, "devices": ("cuda",)}

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry = geometry

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        experts, hidden, inner = self.geometry.experts, self.geometry.hidden, self.geometry.intermediate
        require("x", x, torch.bfloat16, ("T", hidden))
        require("expert_ids", expert_ids, torch.int64, (len(x), self.geometry.top_k))
        require("weights", weights, torch.float32, expert_ids.shape)
        require("w_gate_up", w_gate_up, torch.bfloat16, (experts, 2 * inner, hidden))
        require("w_down", w_down, torch.bfloat16, (experts, hidden, inner))
        rows, ids = x.double(), self.routing(expert_ids)
        total = torch.zeros_like(rows)
        for expert in self.launched(ids):
            gate, up = (rows @ w_gate_up[expert].double().T).chunk(2, dim=1)
            outputs, chosen = (silu(gate) * up) @ w_down[expert].double().T, ids == expert
            outputs *= weights.double().masked_fill(~chosen, 0.0).sum(dim=1, keepdim=True)
            total += outputs.masked_fill_(~chosen.any(dim=1, keepdim=True), 0.0)
        return total.bfloat16()

    def routing(self, expert_ids: Tensor) -> Tensor:
        return expert_ids

    def launched(self, expert_ids: Tensor) -> Iterable[int]:
        return range(self.geometry.experts)


@fault("graph-replay")
class IdleAtCaptureLeftOut(EveryExpertMasked):
    """Launches only the experts that had rows in the warm-up call."""

    def launched(self, expert_ids: Tensor) -> Iterable[int]:
        if not _capturing():
            self._busy: list[int] = expert_ids[expert_ids >= 0].unique().tolist()
        return self._busy


@fault("graph-replay")
class ExpertsRoutedAtCapture(EveryExpertMasked):
    """Plans the routing outside the graph, so every replay follows the warm-up's plan."""

    def routing(self, expert_ids: Tensor) -> Tensor:
        if not _capturing():
            self._ids = expert_ids.clone()
        return self._ids


@fault("graph-replay")
class LayerRoutedAtCapture(ExpertsRoutedAtCapture):
    """Gathers all ranks' experts and plans the routing outside the graph, so every replay follows that plan."""

    kind = "layer"

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device)
        self.group = group

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        if not _capturing():
            self._stacks = self._gather(w_gate_up), self._gather(w_down)
        return super().forward(x, expert_ids, weights, *self._stacks)

    def _gather(self, mine: Tensor) -> Tensor:
        parts = [torch.empty_like(mine) for _ in range(self.group.size())]
        dist.all_gather(parts, mine.contiguous(), self.group)
        return torch.cat(parts)
