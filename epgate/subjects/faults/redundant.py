"""Faults in the plan, the slots and their gradients, and a sound subject that differs in legal ways."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.subjects.faults import fault, sound
from epgate.subjects.redundant import swiglu
from epgate.subjects.redundant.adapter import Batch, Layer
from epgate.subjects.redundant.buffer import Buffer, Expert, Layout, Rows, Storage
from epgate.subjects.redundant.distributed import DistributedBuffer
from epgate.subjects.redundant.planner import Plan
from epgate.subjects.redundant.subject import RedundantExperts

Dispatched = tuple[Tensor, Tensor, Tensor, Batch]


class OverBuffer(RedundantExperts):
    """The production adapter over another buffer."""

    buffer_class: type[DistributedBuffer]

    def allocate(self, slots: int, padding: int) -> Buffer:
        return self.buffer_class(self.peers.group, self.geometry, self.peers.device, slots, padding)


class _Replicated(DistributedBuffer):
    """Every rank holds all E source rows, as serving adapters do."""

    def place(self, home: Expert, trainable: bool) -> Storage:
        storage, counts = super().place(home, trainable), [self.local] * self.peers.world
        (everyone,) = self.peers.move([storage.native[0].flat.repeat(self.peers.world, 1)], counts, counts)
        for expert, row in enumerate(self._split(everyone).rows):
            storage.weights[expert] = storage.weights[expert] or row
        return storage

    def _host(self, rows: Rows, experts: list[int], block: Any) -> None:
        if rows[experts[0]] is None:
            super()._host(rows, experts, block)


class _UndefinedTail(_Replicated):
    def dispatch(self, *arguments: Any) -> tuple[Tensor, Layout]:
        rows, layout = super().dispatch(*arguments)
        return torch.cat([rows, rows.new_full((3, rows.shape[1]), float("nan"))]), layout


@sound
class KeepsFreshSlots(OverBuffer):
    """Holds every source row, pads groups to 5 rows, has a tail of NaN, and skips a prefetch that is in place."""

    buffer_class = _UndefinedTail
    default_padding = 5
    _held: object = None

    def fetch(self, layer: Layer, layout: Layout) -> None:
        wanted = (layer, layout.native.plan.borrowed)
        if self._held != wanted:
            super().fetch(layer, layout)
        self._held, self._resident = wanted, layout


@fault("slots")
class ComputesFromSourceRow(OverBuffer):
    """Takes experts_to_copy for a map of compute, so slot groups read the replicated source rows."""

    buffer_class = _Replicated

    def experts_forward(self, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        sources = layer.storage.weights[: self.geometry.experts]
        mapped = sources + [sources[expert] for expert in layout.experts_to_copy]
        return swiglu.forward(rows, layout.cu_seqlens, mapped, self.buffer.padding)


@fault("slots")
class SkipsPrefetch(RedundantExperts):
    """Never fills its slots."""

    def fetch(self, layer: Layer, layout: Layout) -> None:
        self._resident = layout


@fault("slots")
class SlotsFromEarlierStep(RedundantExperts):
    """Prefetches only when the layer changes, though the plan changes at every step."""

    _held: object = None

    def key(self, layer: Layer, layout: Layout) -> object:
        return layer

    def fetch(self, layer: Layer, layout: Layout) -> None:
        if self._held != self.key(layer, layout):
            super().fetch(layer, layout)
        self._held, self._resident = self.key(layer, layout), layout


@fault("slots")
class SlotsFromEarlierLayer(SlotsFromEarlierStep):
    """Skips a prefetch of the same experts, though they are another layer's."""

    def key(self, layer: Layer, layout: Layout) -> object:
        return layout.native.plan.borrowed


@fault("slots")
class ComputesFromPrivateCopy(RedundantExperts):
    """Fills its slots, but computes with a copy of them that no one can see."""

    def fetch(self, layer: Layer, layout: Layout) -> None:
        super().fetch(layer, layout)
        self._copy: Rows = [row and Expert(*(part.clone() for part in row)) for row in layer.storage.weights]

    def experts_forward(self, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        return swiglu.forward(rows, layout.cu_seqlens, self._copy, self.buffer.padding)


class _NeverBorrows(DistributedBuffer):
    def plan(self, counts: Tensor) -> Plan:
        plan, every = super().plan(counts), np.arange(self.geometry.experts)
        shares = np.zeros_like(plan.shares)
        shares[every, every // self.local] = plan.shares.sum(axis=1)
        return replace(plan, shares=shares, borrowed=[[] for _ in plan.borrowed])


@fault("slots")
class UsesNoSlot(OverBuffer):
    """Computes every route on its home rank: the answer is right, and no slot is ever used."""

    buffer_class = _NeverBorrows


@fault("slots")
class DivertedByDeepEPSetting(RedundantExperts):
    """Leaves its own path when DeepEP's BF16-dispatch fallback is set."""

    def allocate(self, slots: int, padding: int) -> Buffer:
        chosen = _NeverBorrows if os.environ.get("SGLANG_DEEPEP_BF16_DISPATCH") else DistributedBuffer
        return chosen(self.peers.group, self.geometry, self.peers.device, slots, padding)


@fault("plan")
class ListsIdleSlots(RedundantExperts):
    """Lists expert 0, not -1, for a slot that it does not use."""

    def dispatch(self, *arguments: Any) -> Dispatched:
        rows, cu_seqlens, experts_to_copy, handle = super().dispatch(*arguments)
        return rows, cu_seqlens, experts_to_copy.clamp(min=0), handle


@fault("plan")
class OmitsUsedSlot(RedundantExperts):
    """Leaves its first replica out of experts_to_copy, though that slot's group has rows."""

    def dispatch(self, *arguments: Any) -> Dispatched:
        rows, cu_seqlens, experts_to_copy, handle = super().dispatch(*arguments)
        experts_to_copy[0] = -1
        return rows, cu_seqlens, experts_to_copy, handle


@fault("plan")
class SegmentsPastCapacity(RedundantExperts):
    """Sizes its buffer for the routes and one block of padding, though every group is padded."""

    def dispatch(self, *arguments: Any) -> Dispatched:
        rows, cu_seqlens, experts_to_copy, handle = super().dispatch(*arguments)
        capacity = self.geometry.max_tokens * self.geometry.top_k + self.buffer.padding
        return rows[:capacity], cu_seqlens, experts_to_copy, handle


@fault("plan")
class LosesFirstRoute(RedundantExperts):
    """Clears one row too many, so a rank's first route turns into padding."""

    def dispatch(self, *arguments: Any) -> Dispatched:
        rows, cu_seqlens, experts_to_copy, handle = super().dispatch(*arguments)
        rows[:1] = 0
        return rows, cu_seqlens, experts_to_copy, handle


class _ZeroGuests(DistributedBuffer):
    def _host(self, rows: Rows, experts: list[int], block: Any) -> None:
        block.flat.zero_()
        super()._host(rows, experts, block)


@fault("few-slots")
class DropsExpertsWithoutSlot(OverBuffer):
    """Computes a borrowed expert that got no slot with a global row that this rank never filled."""

    buffer_class = _ZeroGuests


class _Scaled(DistributedBuffer):
    factor: float

    def reduce_grad(self, storage: Storage, layout: Layout) -> None:
        if self.peers.rank == 1:
            self._pools[torch.float32].flat[0] *= self.factor
        super().reduce_grad(storage, layout)


@fault("gradients")
class LosesReplicaGradient(OverBuffer):
    """One slot's gradient, on one rank, never reaches home."""

    buffer_class = type("Loses", (_Scaled,), {"factor": 0.0})


@fault("gradients")
class DoublesReplicaGradient(OverBuffer):
    """One slot's gradient, on one rank, is added at home twice."""

    buffer_class = type("Doubles", (_Scaled,), {"factor": 2.0})


class _Uncleared(DistributedBuffer):
    def reduce_grad(self, storage: Storage, layout: Layout) -> None:
        slots = self._pools[torch.float32].flat
        before = slots.clone()
        super().reduce_grad(storage, layout)
        slots.copy_(before)


@fault("gradients")
class LeavesSlotGradients(OverBuffer):
    """Does not clear its slots' gradients, so the next microbatch sends them home again."""

    buffer_class = _Uncleared


@fault("gradients")
class BackwardWithLaterLayersSlots(RedundantExperts):
    """Does not prefetch again in backward, though a later layer has taken the shared slots."""

    def experts_backward(self, grad: Tensor, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        self._resident = layout
        return super().experts_backward(grad, rows, layer, layout)
