"""Subjects that are right until an offset needs more than 32 bits. All but one need a GPU's memory to get there."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.combines import Combine
from epgate.subjects.faults.experts_sound import Loop, LoopOnRanks
from epgate.subjects.faults.transports import Route, Sent, Transport
from epgate.subjects.faults.wgrad import WgradLoop

WRAP = 2**32
ON_CUDA: dict[str, Any] = {"backward": False, "devices": ("cuda",)}


def _wrap_rows(rows: Tensor, width: int) -> Tensor:
    """In place: a row whose offset in a buffer of this width wraps round is read from the buffer's start."""
    beyond = rows[WRAP // width :]
    beyond.copy_(rows[: len(beyond)])
    return rows


def _wrapped_slice(stack: Tensor, expert: int, unit: int) -> Tensor:
    """An expert's slice, at an offset that counts `unit` for each element."""
    size = stack[0].numel()
    start = expert * size * unit % WRAP // unit
    return stack.flatten()[start : start + size].view_as(stack[0])


class Lean(Loop):
    """Holds one BF16 buffer of rows, and widens one expert at a time."""

    limits = ON_CUDA
    dtype = torch.bfloat16

    def experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        for expert, part in enumerate(rows.split(experts.bincount(minlength=self.local).tolist())):
            gate, up = self.gemm(part.float(), self.weight(w_gate_up, expert).float()).chunk(2, dim=1)
            part.copy_(self.gemm(self.activate(gate, up), self.weight(w_down, expert).float()))
        return rows

    def weight(self, stack: Tensor, expert: int) -> Tensor:
        return stack[expert]

    def combine(self, outputs: Tensor, shares: Tensor, token: Tensor, tokens: int) -> Tensor:
        total = shares.new_zeros(tokens, outputs.shape[1])
        for part, share, target in zip(*(whole.split(2**14) for whole in (outputs, shares, token)), strict=True):
            total.index_add_(0, target, part * share)
        return total.bfloat16()


@fault("large-offsets")
class RouteOffsetWraps(Lean):
    """Keeps 32 bits of a route's index times the width."""

    limits = {"backward": False}

    def routes(self, expert_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (token, slot, experts), top_k = super().routes(expert_ids), self.geometry.top_k
        return (token * top_k + slot) % (WRAP // self.geometry.hidden) // top_k, slot, experts


@fault("large-offsets")
class RowOffsetWraps(Lean):
    """Keeps 32 bits of a sorted row's offset in elements."""

    def experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        return super().experts(_wrap_rows(rows, self.geometry.hidden), experts, w_gate_up, w_down)


@fault("large-offsets")
class ActivationOffsetWraps(Lean):
    """Keeps 32 bits of a row's offset among the gate and up values."""

    def experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        return super().experts(_wrap_rows(rows, 2 * self.geometry.intermediate), experts, w_gate_up, w_down)


@fault("large-offsets")
class WeightBytesWrap(Lean):
    """Keeps 32 bits of an expert's offset in bytes."""

    def weight(self, stack: Tensor, expert: int) -> Tensor:
        return _wrapped_slice(stack, expert, stack.element_size())


@fault("large-offsets")
class WeightElementsWrap(Lean):
    """Keeps 32 bits of an expert's offset in elements."""

    def weight(self, stack: Tensor, expert: int) -> Tensor:
        return _wrapped_slice(stack, expert, 1)


@fault("large-offsets")
class LayerRouteOffsetWraps(LoopOnRanks, RouteOffsetWraps):
    """Keeps 32 bits of a route's index times the width, where it sends."""

    limits = ON_CUDA


@fault("large-offsets")
class LayerRowOffsetWraps(LoopOnRanks, RowOffsetWraps):
    """Keeps 32 bits of a received row's offset in elements."""


@fault("large-offsets")
class LayerWeightElementsWrap(LoopOnRanks, WeightElementsWrap):
    """Keeps 32 bits of a local expert's offset in elements."""


@fault("large-offsets")
class SentRouteOffsetWraps(Transport):
    """Keeps 32 bits of a route's index times the width, and so sends an early token for a late one."""

    limits = ON_CUDA

    def send(self, x: Tensor, route: Route) -> Sent:
        return super().send(_wrap_rows(x.clone(), self.geometry.top_k * self.geometry.hidden), route)


@fault("large-offsets")
class ReceivedRowOffsetWraps(Transport):
    """Keeps 32 bits of a received row's offset in elements."""

    limits = ON_CUDA

    def send(self, x: Tensor, route: Route) -> Sent:
        rows, experts, route = super().send(x, route)
        return _wrap_rows(rows, self.geometry.hidden), experts, route


@fault("large-offsets")
class WgradElementsWrap(WgradLoop):
    """Keeps 32 bits of a slice's offset in elements."""

    limits = {"devices": ("cuda",)}
    unit = 1

    def slices(self, out: Tensor) -> Sequence[Tensor]:
        return [_wrapped_slice(out, expert, self.unit) for expert in range(len(out))]


@fault("large-offsets")
class WgradBytesWrap(WgradElementsWrap):
    """Keeps 32 bits of a slice's offset in bytes."""

    unit = 4


@fault("large-offsets")
class WgradRowOffsetWraps(WgradLoop):
    """Keeps 32 bits of a row's offset in `grad_rows`."""

    limits = {"devices": ("cuda",)}

    def rows(self, grad_rows: Tensor, act_rows: Tensor, own: slice) -> tuple[Tensor, Tensor]:
        at = torch.arange(own.start, own.stop, device=grad_rows.device) % (WRAP // grad_rows.shape[1])
        return grad_rows[at].float(), act_rows[own].float()


@fault("large-offsets")
class FewTokensOffsetWraps(Combine):
    """Takes few tokens, and keeps 32 bits of a row's offset in their large buffer."""

    limits = {**ON_CUDA, "max_tokens": 256}

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row.fmod(WRAP // rows.shape[1]), weights)
