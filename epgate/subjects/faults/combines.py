"""Combines that sum in legal ways, and the base that the faulty ones change one step of."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.faults import sound
from epgate.subjects.kernels.arguments import require
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.protocols import Geometry


class Combine:
    kind = "combine"
    reduction = "canonical_v1"
    limits: dict[str, Any] = {}
    features: tuple[str, ...] = ()

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        self.geometry = geometry
        self.calls = 0

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        require("rows", rows, torch.bfloat16, ("N", self.geometry.hidden))
        require("slot_to_row", slot_to_row, torch.int64, ("T", self.geometry.top_k))
        require("weights", weights, torch.float32, slot_to_row.shape)
        if ((slot_to_row < -1) | (slot_to_row >= len(rows))).any():
            raise ValueError("slot_to_row names a row that is not there")
        self.calls += 1
        return self.sum(rows, slot_to_row, weights)

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return canonical_combine_v1(rows, slot_to_row, weights)


def products(rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> list[Tensor]:
    """For each slot, its FP32 products [T,H]; zero where it is inactive."""
    padded = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    return list((padded[slot_to_row].float() * weights.masked_fill(slot_to_row < 0, 0.0)[:, :, None]).unbind(1))


def in_turn(terms: list[Tensor]) -> Tensor:
    return sum(terms, torch.zeros_like(terms[0]))


@sound
class UnfusedSum(Combine):
    """Multiplies, then adds, and says so."""

    reduction = "fp32_products"

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return in_turn(products(rows, slot_to_row, weights)).bfloat16()


@sound
class TreeSum(Combine):
    """Adds in pairs, and declares no order."""

    reduction = "any_order"

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        terms = products(rows, slot_to_row, weights)
        while len(terms) > 1:
            terms = [in_turn(terms[at : at + 2]) for at in range(0, len(terms), 2)]
        return terms[0].bfloat16()


@sound
class RoundedBackwards(Combine):
    """Rounds each product to BF16, adds from the last slot, and declares no order."""

    reduction = "any_order"

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        return in_turn([term.bfloat16().float() for term in products(rows, slot_to_row, weights)][::-1]).bfloat16()


@sound
class Bf16ByRow(Combine):
    """Accumulates in BF16 as the rows lie, which is by expert in a grouped buffer, and says so."""

    reduction = "bf16_by_expert"

    def sum(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        by_row, order = slot_to_row.sort(dim=1, stable=True)
        return in_turn([term.bfloat16() for term in products(rows, by_row, weights.gather(1, order))])
