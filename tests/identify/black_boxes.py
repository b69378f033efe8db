"""Subjects whose arithmetic is known to the tests. None shares code with the oracles."""

import os
import time

import torch

from epgate.subjects.adapters.grouped_mm import GroupedMM
from epgate.subjects.transports.all_to_all import AllToAll


class Unfused:
    """Declares the canonical program, and multiplies before it adds."""

    kind = "combine"
    reduction = "canonical_v1"

    def __init__(self, geometry, device):
        pass

    def products(self, rows, slot_to_row, weights):
        return torch.where(slot_to_row[:, :, None] < 0, 0.0, rows[slot_to_row].float() * weights[:, :, None])

    def combine(self, rows, slot_to_row, weights):
        return sum(self.products(rows, slot_to_row, weights).unbind(1)).bfloat16()


class Tree(Unfused):
    reduction = "any_order"

    def combine(self, rows, slot_to_row, weights):
        level = self.products(rows, slot_to_row, weights)
        while level.shape[1] > 1:
            level = level[:, 0::2] + level[:, 1::2]
        return (level[:, 0] + 0.0).bfloat16()


class BackwardsInLargeBatches(Unfused):
    reduction = "fp32_products"

    def combine(self, rows, slot_to_row, weights):
        if len(weights) > 8:
            slot_to_row, weights = slot_to_row.flip(1), weights.flip(1)
        return super().combine(rows, slot_to_row, weights)


class NarrowOnOneRank(AllToAll):
    def __init__(self, group, geometry, device):
        super().__init__(group, geometry, device)
        self.narrows = group.rank() == 1

    def dispatch(self, x, expert_ids, weights):
        return super().dispatch(x, expert_ids, weights.bfloat16().float() if self.narrows else weights)


class RotatedChannels(GroupedMM):
    """The same sum over slots, and another order within the down projection."""

    def forward(self, x, expert_ids, weights, w_gate_up, w_down):
        w_gate_up = w_gate_up.unflatten(1, (2, -1)).roll(3, dims=2).flatten(1, 2)
        return super().forward(x, expert_ids, weights, w_gate_up, w_down.roll(3, dims=2))


class Crashes(Unfused):
    def combine(self, rows, slot_to_row, weights):
        os._exit(0)


class Hangs(Unfused):
    def combine(self, rows, slot_to_row, weights):
        time.sleep(600)


class Absent(Unfused):
    @staticmethod
    def unavailable(device, world, geometry):
        return "its library is not installed"
