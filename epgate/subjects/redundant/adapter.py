"""The BF16 adapter over a redundant-expert buffer. Its subclasses differ only in the buffer."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from epgate.subjects import lifetime
from epgate.subjects.kernels.arguments import require, require_even_share
from epgate.subjects.protocols import REFUSALS, Geometry
from epgate.subjects.redundant import swiglu
from epgate.subjects.redundant.buffer import Buffer, Expert, Layout, Rows, Storage
from epgate.subjects.redundant.contract import Traits, check_settings, check_weights
from epgate.subjects.transports.peers import Peers
from epgate.subjects.transports.routes import check_dispatch

_UPDATED = "online weight updates are not supported while copies are cached; load the weights again"


@dataclass(frozen=True, eq=False)
class Layer:
    """The caller's weights, and the buffer's copy of them."""

    adapter: "Adapter"
    w_gate_up: Tensor
    w_down: Tensor
    storage: Storage

    def versions(self) -> list[int]:
        return [w._version for w in (self.w_gate_up, self.w_down) if not w.is_inference()]

    def check_current(self) -> None:
        # By bytes, because a write through `.data` leaves no trace in a tensor's version.
        for name, now, kept in zip(Expert._fields, _parts(self.w_gate_up, self.w_down), self.storage.home, strict=True):
            alike = (now.dtype, now.device) == (kept.dtype, kept.device)
            if not (alike and torch.equal(now.view(torch.int16), kept.view(torch.int16))):
                raise NotImplementedError(f"the {name} weights changed after load: {_UPDATED}")


@dataclass(frozen=True, eq=False)
class Batch:
    """What `dispatch` returns as its handle. It is in flight until it is combined or dropped."""

    layer: Layer
    layout: Layout
    rows: int
    versions: list[int]


class Adapter(ABC):
    """Every rank of `group` makes the same calls, backward included.

    What one rank refuses in `load`, `dispatch` or `combine`, all refuse.
    """

    kind = "redundant"
    features: tuple[str, ...] = ("cleanup-registry",)
    default_padding: int

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        geometry: Geometry,
        device: torch.device | str,
        slots: int | None = None,
        padding: int | None = None,
        **settings: object,
    ) -> None:
        check_settings(settings)
        self.peers, self.geometry = Peers(group, device), geometry
        require_even_share(geometry.experts, self.peers.world)
        count = _positive("slots", geometry.experts // self.peers.world if slots is None else slots)
        height = _positive("padding", self.default_padding if padding is None else padding)
        self._in_flight: Callable[[], Batch | None] = lambda: None
        self._resident: Layout | None = None  # the dispatch whose copies are in the slots
        self._owned = lifetime.own(lambda: self.allocate(count, height), lambda buffer: buffer.destroy())

    @abstractmethod
    def allocate(self, slots: int, padding: int) -> Buffer: ...

    @property
    def buffer(self) -> Buffer:
        return self._owned.value

    def load(self, w_gate_up: Tensor, w_down: Tensor, **traits: Any) -> Layer:
        """Cache one layer: this rank's experts as [L,2I,H] and [L,H,I]. `traits` are the fields of `Traits`."""
        buffer, problem, trainable = self.buffer, None, False
        try:
            check_weights(w_gate_up, w_down, Traits(**traits), self.geometry, self.peers.world, self.peers.device)
            trainable = w_gate_up.requires_grad or w_down.requires_grad
        except REFUSALS as error:
            problem = error
        self.peers.agree(f"load of {self.geometry}, slots={buffer.slots}, trainable={trainable}", problem)
        return Layer(self, w_gate_up, w_down, buffer.place(_parts(w_gate_up, w_down), trainable))

    def weight_rows(self, layer: Layer) -> Rows:
        """The E+B physical rows, as the memory that compute reads."""
        return layer.storage.weights

    def grad_rows(self, layer: Layer) -> Rows:
        """The E+B rows of FP32 gradients. Backward adds into them; the caller zeroes its home rows."""
        if layer.storage.grads is None:
            raise ValueError("the layer has no gradients: its weights did not require them when it was loaded")
        return layer.storage.grads

    def dispatch(
        self, layer: Layer, x: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Batch]:
        """-> rows [N,H] by group; int32 `cu_seqlens` [E+B]; int32 `experts_to_copy` [B]; a handle."""
        problem = None
        try:
            if self._in_flight() is not None:
                raise NotImplementedError("a second batch in flight is not supported: combine the first one")
            if not isinstance(layer, Layer) or layer.adapter is not self:
                raise TypeError("layer is not what this instance's load returned")
            layer.check_current()
            check_dispatch(self.geometry, self.peers.device, x, expert_ids, weights)
        except REFUSALS as error:
            problem = error
        rows, layout = self.buffer.dispatch(x, expert_ids, weights, problem)
        batch = Batch(layer, layout, len(rows), layer.versions())
        self._in_flight = weakref.ref(batch)
        cu_seqlens, experts_to_copy = (
            torch.tensor(values, dtype=torch.int32, device=rows.device)
            for values in (layout.cu_seqlens, layout.experts_to_copy)
        )
        return rows, cu_seqlens, experts_to_copy, batch

    def prefetch(self, handle: Batch) -> None:
        """Copy `experts_to_copy[b]` from its home rank into row E+b."""
        self._check_handle(handle)
        self.fetch(handle.layer, handle.layout)

    def compute(self, rows: Tensor, handle: Batch) -> Tensor:
        """Unweighted SwiGLU of group g with weight row g. It does not communicate, so its refusals are local."""
        self._check_rows(rows, handle)
        if self._resident is not handle.layout:
            raise ValueError("the slots do not hold this batch's experts: call prefetch first")
        layer = handle.layer
        # An input that stands for the weights, whose gradients go to `grad_rows`.
        anchor = rows.new_empty(0).requires_grad_(layer.storage.grads is not None)
        return cast(Tensor, _Compute.apply(rows, anchor, layer, handle.layout))  # type: ignore[no-untyped-call]

    def combine(self, rows: Tensor, handle: Batch) -> Tensor:
        """Unweighted expert outputs [N,H], in dispatch's order -> [T,H], weights applied."""
        problem = None
        try:
            self._check_rows(rows, handle)
            if handle.layer.versions() != handle.versions:
                self._in_flight = lambda: None
                raise NotImplementedError(f"the weights changed in place after dispatch: {_UPDATED}")
        except REFUSALS as error:
            problem = error
        flying, self._in_flight = self._in_flight, lambda: None
        try:
            return self.buffer.combine(rows, None if problem else handle.layout, problem)
        except REFUSALS:
            # Only a refusal keeps the batch. Activation recompute leaves by an exception of its own.
            self._in_flight = flying
            raise

    def forward(self, layer: Layer, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """The four steps in one call."""
        rows, _, _, handle = self.dispatch(layer, x, expert_ids, weights)
        self.prefetch(handle)
        return self.combine(self.compute(rows, handle), handle)

    def update_weights(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(_UPDATED)

    def rebalance(self, *_: object, **__: object) -> None:
        check_settings({"eplb": True})

    def close(self) -> None:
        """Destroy the buffer. If that raises, the buffer stays owned, and `close` can be called again."""
        self._owned.release()
        self._resident = None

    def fetch(self, layer: Layer, layout: Layout) -> None:
        self._resident = None
        self.buffer.prefetch(layer.storage, layout)
        self._resident = layout

    def experts_forward(self, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        return swiglu.forward(rows, layout.cu_seqlens, layer.storage.weights, self.buffer.padding)

    def experts_backward(self, grad: Tensor, rows: Tensor, layer: Layer, layout: Layout) -> Tensor:
        # Layers share the slots, so a later forward may have replaced this one's copies.
        if self._resident is not layout:
            self.fetch(layer, layout)
        storage = layer.storage
        d_rows = swiglu.backward(grad, rows, layout.cu_seqlens, storage.weights, storage.grads, self.buffer.padding)
        if storage.grads is not None:
            self.buffer.reduce_grad(storage, layout)
        return d_rows

    def _check_handle(self, handle: Batch) -> None:
        if not isinstance(handle, Batch):
            raise TypeError(f"handle is {type(handle).__name__}, required what dispatch returned")
        if handle is not self._in_flight():
            raise ValueError("handle is not the batch in flight: it was combined already, or is another instance's")

    def _check_rows(self, rows: Tensor, handle: Batch) -> None:
        self._check_handle(handle)
        require("rows", rows, torch.bfloat16, (handle.rows, self.geometry.hidden), self.peers.device)


def _parts(w_gate_up: Tensor, w_down: Tensor) -> Expert:
    gate, up = w_gate_up.detach().chunk(2, dim=1)
    return Expert(gate, up, w_down.detach())


def _positive(name: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} is {value!r}, required a positive integer")
    return value


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, anchor: Tensor, layer: Layer, layout: Layout) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.layer, ctx.layout = layer, layout
        return layer.adapter.experts_forward(rows.contiguous(), layer, layout)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        # Unpacked first: under checkpointing this reruns the forward, which refills the slots.
        (rows,) = ctx.saved_tensors
        d_rows = ctx.layer.adapter.experts_backward(grad.contiguous(), rows.contiguous(), ctx.layer, ctx.layout)
        return d_rows, None, None, None
