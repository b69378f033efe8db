"""What the adapter asks of a communication buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Expert(NamedTuple):
    """One physical row, or with one more leading dimension several."""

    gate: Tensor  # [I,H]
    up: Tensor  # [I,H]
    down: Tensor  # [H,I]

    def rows(self) -> list["Expert"]:
        return [Expert(*parts) for parts in zip(*self, strict=True)]


Rows = list[Expert | None]  # E+B physical rows; None where this rank holds no such row


@dataclass(frozen=True, eq=False)
class Storage:
    """One layer as a buffer holds it. Slots may be shared with other layers."""

    home: Expert  # this rank's L experts, which `weights` has as views
    weights: Rows
    grads: Rows | None  # FP32; None for frozen weights
    native: Any  # the buffer's own


@dataclass(frozen=True, eq=False)
class Layout:
    """One dispatch."""

    cu_seqlens: Sequence[int]  # [E+B] padded end offsets
    experts_to_copy: Sequence[int]  # [B], -1 for an unused slot
    native: Any


class Buffer(Protocol):
    """Every method is collective. A `problem` is a refusal by this rank, to be raised on all."""

    slots: int
    padding: int

    def place(self, home: Expert, trainable: bool) -> Storage:
        """Copy this rank's experts into physical rows."""

    def dispatch(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, problem: Exception | None
    ) -> tuple[Tensor, Layout]:
        """Plan, and send each route to its group. Differentiable."""

    def prefetch(self, storage: Storage, layout: Layout) -> None:
        """Make every row that has a group readable on this rank."""

    def combine(self, rows: Tensor, layout: Layout | None, problem: Exception | None) -> Tensor:
        """Weight and sum. Differentiable. `layout` is None only with a problem."""

    def reduce_grad(self, storage: Storage, layout: Layout) -> None:
        """Add the gradients of copies to their home rows, and zero them."""

    def destroy(self) -> None: ...
