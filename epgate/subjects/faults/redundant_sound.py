"""A sound redundant-expert subject that shares no code with the built-in one. It is the protocol at its shortest."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.faults import sound
from epgate.subjects.protocols import Geometry


@dataclass
class Layer:
    own: tuple[Tensor, Tensor]  # the caller's tensors
    gate_up: Tensor  # [E+B,2I,H]
    down: Tensor  # [E+B,H,I]


@dataclass
class Handle:
    layer: Layer
    sizes: list[int]  # [E+B]
    experts_to_copy: Tensor  # only those in use
    tokens: Tensor  # [N], among the R x max_tokens of the world
    weights: Tensor  # [N]
    count: int


@sound
class GathersEverything:
    """Sorts the world's routes by expert and deals out equal runs, with no padding and live weight updates."""

    kind = "redundant"
    limits = {"backward": False, "buffer": False, "batch_invariant": False, "devices": ("cpu",)}

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device, slots: int = 2) -> None:
        self.group, self.geometry, self.slots, self.busy = group, geometry, slots, False
        self.rank, self.world = group.rank(), group.size()
        self.local = geometry.experts // self.world

    def load(self, w_gate_up: Tensor, w_down: Tensor) -> Layer:
        hidden, inner, rows = self.geometry.hidden, self.geometry.intermediate, self.geometry.experts + self.slots
        _require(w_gate_up, torch.bfloat16, self.local, 2 * inner, hidden)
        _require(w_down, torch.bfloat16, self.local, hidden, inner)
        return Layer((w_gate_up, w_down), *(w.new_zeros(rows, *w.shape[1:]) for w in (w_gate_up, w_down)))

    def weight_rows(self, layer: Layer) -> list[tuple[Tensor, ...]]:
        return list(zip(*layer.gate_up.chunk(2, dim=1), layer.down, strict=True))

    def dispatch(
        self, layer: Layer, x: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Handle]:
        geometry, experts = self.geometry, self.geometry.experts
        _require(x, torch.bfloat16, len(x), geometry.hidden)
        _require(expert_ids, torch.int64, len(x), geometry.top_k)
        _require(weights, torch.float32, len(x), geometry.top_k)
        if self.busy or len(x) > geometry.max_tokens or ((expert_ids < -1) | (expert_ids >= experts)).any():
            raise ValueError("a second batch in flight, too many tokens, or an id out of range")
        self.busy, room = True, (0, 0, 0, geometry.max_tokens - len(x))
        all_x, all_ids, all_weights = (
            self._gather(torch.nn.functional.pad(part, room, value=-1)) for part in (x, expert_ids, weights)
        )
        ids, routes = all_ids.flatten().sort(stable=True)
        ids, routes = (part[ids >= 0].tensor_split(self.world)[self.rank] for part in (ids, routes))
        copied = ids[ids // self.local != self.rank].unique()[: self.slots]
        group_of = torch.arange(experts).index_copy_(0, copied, experts + torch.arange(len(copied)))
        routes = routes[group_of[ids].argsort(stable=True)]
        sizes, tokens = group_of[ids].bincount(minlength=experts + self.slots), routes // geometry.top_k
        experts_to_copy = torch.nn.functional.pad(copied, (0, self.slots - len(copied)), value=-1)
        handle = Handle(layer, sizes.tolist(), copied, tokens, all_weights.take(routes), len(x))
        return all_x[tokens], sizes.cumsum(0).int(), experts_to_copy.int(), handle

    def prefetch(self, handle: Handle) -> None:
        for rows, own in zip((handle.layer.gate_up, handle.layer.down), handle.layer.own, strict=True):
            sources = self._gather(own)
            rows[: len(sources) + len(handle.experts_to_copy)] = torch.cat([sources, sources[handle.experts_to_copy]])

    def compute(self, rows: Tensor, handle: Handle) -> Tensor:
        out = torch.empty_like(rows)
        for group, (part, into) in enumerate(zip(rows.split(handle.sizes), out.split(handle.sizes), strict=True)):
            if len(part):
                gate, up = (part.float() @ handle.layer.gate_up[group].float().T).bfloat16().chunk(2, dim=1)
                into.copy_((torch.nn.functional.silu(gate) * up).float() @ handle.layer.down[group].float().T)
        return out

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        sums = torch.zeros(self.world * self.geometry.max_tokens, self.geometry.hidden)
        dist.all_reduce(sums.index_add_(0, handle.tokens, rows * handle.weights[:, None]), group=self.group)
        self.busy = False
        return sums.chunk(self.world)[self.rank][: handle.count].bfloat16()

    def _gather(self, mine: Tensor) -> Tensor:
        parts = [torch.empty_like(mine) for _ in range(self.world)]
        dist.all_gather(parts, mine.contiguous(), self.group)
        return torch.cat(parts)


def _require(tensor: Tensor, dtype: torch.dtype, *shape: int) -> None:
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(f"got {tensor.dtype} {list(tensor.shape)}, required {dtype} {list(shape)}")
