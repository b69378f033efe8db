"""Combines that run a neighbour of the program that they declare."""

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.combines import Combine, TreeSum, in_turn, products


@fault("arithmetic")
class MultiplyThenAdd(Combine):
    """Rounds each product to FP32 before it adds."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return in_turn(products(rows, slot_to_row, weights)).bfloat16()


@fault("arithmetic")
class ReversedSlots(Combine):
    """Adds from the last slot to the first."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row.flip(1), weights.flip(1))


@fault("arithmetic")
class FirstSlotsExchanged(Combine):
    """Adds slot 1 before slot 0."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        order = [1, 0, *range(2, weights.shape[1])] if weights.shape[1] > 1 else [0]
        return super().sum(rows, slot_to_row[:, order], weights[:, order])


@fault("arithmetic")
class ThroughFp64(Combine):
    """Imitates the fused add in FP64, which rounds twice."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        terms = products(rows, slot_to_row, torch.ones_like(weights))
        total = torch.zeros_like(terms[0])
        for term, weight in zip(terms, weights.masked_fill(slot_to_row < 0, 0.0).unbind(1), strict=True):
            total = (total.double() + term.double() * weight.double()[:, None]).float()
        return total.bfloat16()


@fault("arithmetic")
class Bf16Accumulator(TreeSum):
    """Keeps the running sum in BF16."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        first, *others = products(rows, slot_to_row, weights)
        total = first.bfloat16()
        for term in others:
            total = (total + term).bfloat16()
        return total


@fault("arithmetic")
class Bf16Weights(TreeSum):
    """Casts the routing weights to BF16."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row, weights.bfloat16().float())


@fault("arithmetic")
class TiesAwayFromZero(TreeSum):
    """Rounds to BF16 by adding half a unit and cutting, so ties do not go to even."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        total = in_turn(products(rows, slot_to_row, weights))
        out = total.bfloat16()
        out.data = ((total.detach().view(torch.int32) + 0x8000) & -0x10000).view(torch.float32).bfloat16()
        return out


@fault("arithmetic")
class FlushedSubnormals(Combine):
    """Reads subnormal inputs as zero."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows.masked_fill(rows.abs() < 2.0**-126, 0.0), slot_to_row, weights)


@fault("arithmetic")
class Renormalised(TreeSum):
    """Scales each token's weights to add up to 1."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row, weights / weights.sum(dim=1, keepdim=True))


@fault("boundaries")
class Bf16WeightsWhenWide(TreeSum):
    """Its kernel for rows past 4096 columns casts the weights to BF16."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        rounding = (weights.bfloat16().float() - weights).detach()
        return super().sum(rows, slot_to_row, weights + rounding if rows.shape[1] > 4096 else weights)


@fault("rerun")
class OrderOfArrival(TreeSum):
    """Adds in another order on each call, as atomics do."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return super().sum(rows, slot_to_row.roll(self.calls, 1), weights.roll(self.calls, 1))


@fault("invariance")
class KernelChosenBySize(TreeSum):
    """Takes a kernel with another order from 64 tokens up."""

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        if len(weights) < 64:
            return super().sum(rows, slot_to_row, weights)
        return in_turn(products(rows, slot_to_row, weights)).bfloat16()
