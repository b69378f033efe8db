"""One fault in every kind: work is cut at 65,536 tokens, and a short last chunk has room for a row a token, not K."""

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.combines import TreeSum
from epgate.subjects.faults.experts_sound import Loop, LoopOnRanks
from epgate.subjects.faults.redundant import Dispatched
from epgate.subjects.faults.transports import Route, Transport
from epgate.subjects.faults.wgrad import WgradLoop
from epgate.subjects.redundant.adapter import Layer
from epgate.subjects.redundant.subject import RedundantExperts

CHUNK = 2**16


def _room(routes: int, top_k: int) -> int:
    """How many of these routes are kept."""
    start = routes // (CHUNK * top_k) * CHUNK * top_k
    return start + (routes - start) // top_k if start else routes


def _cut(ids: Tensor) -> Tensor:
    places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    return ids.masked_fill(places >= _room(ids.numel(), ids.shape[1]), -1)


@fault("boundaries")
class LastChunkShortOfRows(Transport):
    """Past 65,536 tokens, sends one row for each token of a short last chunk."""

    def plan(self, ids: Tensor, weights: Tensor) -> Route:
        return super().plan(_cut(ids), weights)


@fault("boundaries")
class LastChunkShortOfTerms(TreeSum):
    """Past 65,536 tokens, reads one row for each token of a short last chunk."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, _cut(slot_to_row), weights)


@fault("boundaries")
class LastChunkShortOfRoutes(Loop):
    """Past 65,536 tokens, computes one route for each token of a short last chunk."""

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return super().routes(_cut(expert_ids))


@fault("boundaries")
class LayerLastChunkShort(LoopOnRanks, LastChunkShortOfRoutes):
    """Past 65,536 tokens, sends one route for each token of a short last chunk."""


@fault("boundaries")
class PlansLastChunkShort(RedundantExperts):
    """Past 65,536 tokens, plans one route for each token of a short last chunk."""

    def dispatch(self, layer: Layer, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Dispatched:
        return super().dispatch(layer, x, _cut(expert_ids), weights)


@fault("boundaries")
class WgradLastChunkShort(WgradLoop):
    """Past the rows of 65,536 tokens, adds one row for each token of a short last chunk."""

    def ends(self, offsets: Tensor, rows: int) -> list[int]:
        return super().ends(offsets.clamp(max=_room(rows, self.geometry.top_k)), rows)
