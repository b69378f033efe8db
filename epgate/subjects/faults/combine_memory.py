"""Combines that read, write or remember the wrong thing."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.combines import Combine, TreeSum
from epgate.subjects.faults.hooks import with_gradient
from epgate.subjects.kernels.delivery import admit_delivery


@fault("row-order")
class OneSlotDropped(TreeSum):
    """Skips the last slot of the last token."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        slot_to_row = slot_to_row.clone()
        slot_to_row[-1:, -1] = -1
        return super().sum(rows, slot_to_row, weights)


@fault("row-order")
class WeightsMisordered(TreeSum):
    """Gives the last token its weights in another order."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row, torch.cat([weights[:-1], weights[-1:].roll(1, 1)]))


@fault("row-order")
class UnwrittenElements(TreeSum):
    """Never writes the last 16 elements of a zeroed output."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        out = super().sum(rows, slot_to_row, weights).clone()
        out.view(-1)[-16:] = 0
        return out


@fault("row-order")
class MaskedByMultiplying(TreeSum):
    """Reads row 0 for an inactive slot, and multiplies it by zero."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row.clamp(min=0 if len(rows) else -1), weights * (slot_to_row >= 0))


@fault("payload")
class HidesNan(Combine):
    """Turns NaN in its output into zero."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        out = super().sum(rows, slot_to_row, weights)
        return out.masked_fill(out.isnan(), 0.0)


@fault("gradients")
class GradientsToRowZero(Combine):
    """Stores every row's gradient to row 0."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        rows = with_gradient(rows, lambda grad: torch.cat([grad[-1:], torch.zeros_like(grad[1:])]))
        return super().sum(rows, slot_to_row, weights)


@fault("gradients")
class Bf16WeightGradient(TreeSum):
    """Rounds the routing weights' gradient to BF16."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        weights = with_gradient(weights, lambda grad: grad.bfloat16().float())
        return super().sum(rows, slot_to_row, weights)


@fault("admission")
class SlotLabelIgnored(Combine):
    """Admits rows by token and expert, and ignores the slot that travelled with them."""

    features = ("admission",)

    def admit(self, labels: Tensor, slot_to_row: Tensor, *rest: Any) -> None:
        labels, (token, slot) = labels.clone(), ((slot_to_row >= 0) & (slot_to_row < len(labels))).nonzero().unbind(1)
        labels[slot_to_row[token, slot], 2] = slot.int()
        admit_delivery(labels, slot_to_row, *rest)


@fault("shapes")
class WeightsReshaped(Combine):
    """Takes any weights with the right number of elements, transposed ones too."""

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        fits = weights.numel() == slot_to_row.numel()
        return super().combine(rows, slot_to_row, weights.reshape(slot_to_row.shape) if fits else weights)


@fault("right-or-refused")
class StridesIgnored(Combine):
    """Reads its rows from their address as if they were contiguous."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows.as_strided(rows.shape, (rows.shape[1], 1)), slot_to_row, weights)


@fault("boundaries")
class RaggedTail(Combine):
    """Leaves the columns after the last whole tile of 128 unwritten."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        out, whole = super().sum(rows, slot_to_row, weights), rows.shape[1] // 128 * 128 or rows.shape[1]
        return torch.cat([out[:, :whole], torch.empty_like(out[:, whole:])], dim=1)


@fault("boundaries")
class SixteenBitRows(TreeSum):
    """Keeps a row's number in 16 bits."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, torch.where(slot_to_row < 0, slot_to_row, slot_to_row % 2**16), weights)


@fault("boundaries")
class BackwardGridTooShort(Combine):
    """Its backward kernel is launched for at most 512 tokens."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        out = super().sum(rows, slot_to_row, weights)
        return torch.cat([out[:512], out[512:].detach()])


@fault("sequence")
class OutputBufferReused(Combine):
    """Returns its results in two buffers, taking turns."""

    buffers: Tensor | None = None

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        out = super().sum(rows, slot_to_row, weights)
        if self.buffers is None:
            self.buffers = out.new_empty(2, self.geometry.max_tokens, out.shape[1])
        if len(out) <= self.geometry.max_tokens:
            out.data = self.buffers[self.calls % 2, : len(out)].copy_(out.detach())
        return out


@fault("reopen")
class WorkspaceFreedByAnother(Combine):
    """Shares one workspace among instances, and any one's `close` frees it."""

    workspace: dict[str, Tensor] = {}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.workspace["one"] = torch.ones(())

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row, weights * self.workspace["one"])

    def close(self) -> None:
        self.workspace.clear()


@fault("microbatches")
class LatestWeightsInBackward(Combine):
    """Keeps the weights for backward in one buffer, which the next forward overwrites."""

    kept = torch.empty(0)

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        if self.kept.shape != weights.shape:
            self.kept = torch.empty_like(weights)
        weights = weights.clone()
        weights.data = self.kept.copy_(weights.detach())
        return super().sum(rows, slot_to_row, weights)
