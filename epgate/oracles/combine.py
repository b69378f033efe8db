"""The programs that real combines run, reproduced bit for bit, and the bound for a free order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from epgate.oracles import bounds
from epgate.oracles.fma import add_rounding_once

RANKS_A_NODE = 8


@dataclass(frozen=True)
class Slots:
    """What a combine sums. Nothing of an inactive slot is read but its id."""

    terms: Tensor  # BF16 [T,K,H], each slot's unweighted expert output
    weights: Tensor  # FP32 [T,K]
    ids: Tensor  # int64 [T,K], -1 on an inactive slot
    ranks: Tensor  # int64 [T,K], where each slot's expert lives

    def products(self) -> Tensor:
        """Exact, in FP64. An inactive slot gives -0, the one number whose addition changes nothing."""
        exact = self.terms.double().mul_(self.weights.double()[:, :, None])
        return exact.masked_fill_(self.ids[:, :, None] < 0, -0.0)


Program = Callable[[Slots], Tensor]


def _fp32(value: Tensor) -> Tensor:
    return value.float().double()


def _bf16(value: Tensor) -> Tensor:
    return value.float().bfloat16().double()


def _by(key: Tensor, products: Tensor) -> Tensor:
    order = key.argsort(dim=1, stable=True)
    return products.gather(1, order[:, :, None].expand_as(products))


@dataclass(frozen=True)
class Chain:
    """One accumulator from +0, one addition a slot, and a last rounding to BF16."""

    product: Literal["fused", "FP32", "BF16"] = "fused"
    order: Literal["slot", "reversed slot", "ascending expert", "ascending rank"] = "slot"
    accumulator: Literal["FP32", "BF16", "FP64"] = "FP32"

    def __call__(self, slots: Slots) -> Tensor:
        products = slots.products()
        if self.product != "fused":
            products = _fp32(products) if self.product == "FP32" else _bf16(products)
        if self.order == "reversed slot":
            products = products.flip(1)
        elif self.order != "slot":
            products = _by(slots.ids if self.order == "ascending expert" else slots.ranks, products)
        total = products.new_zeros(products.shape[0], products.shape[2])
        for term in products.unbind(1):
            total = total + term if self.accumulator == "FP64" else add_rounding_once(term, total)
            if self.accumulator == "BF16":
                total = _bf16(total)
        return total.float().bfloat16()

    def __str__(self) -> str:
        products = "fused multiply-adds" if self.product == "fused" else f"products rounded to {self.product}"
        return f"{products}, summed in {self.accumulator} in {self.order} order"


class RankPartials:
    """DeepEP's normal mode, with the canonical program over the slots on each expert rank."""

    def __call__(self, slots: Slots) -> Tensor:
        products = _by(slots.ranks, slots.products())
        ranks = slots.ranks.sort(dim=1).values
        after = torch.cat([ranks[:, 1:], torch.full_like(ranks[:, :1], -2 * RANKS_A_NODE)], dim=1)
        rank_ends = (ranks != after)[:, :, None]
        node_ends = (ranks // RANKS_A_NODE != after // RANKS_A_NODE)[:, :, None]
        on_rank = on_node = total = products.new_zeros(products.shape[0], products.shape[2])
        for at, term in enumerate(products.unbind(1)):
            on_rank = add_rounding_once(term, on_rank)
            on_node = torch.where(rank_ends[:, at], _fp32(on_node + _bf16(on_rank)), on_node)
            total = torch.where(node_ends[:, at], _fp32(total + _bf16(on_node)), total)
            on_rank = on_rank.masked_fill(rank_ends[:, at], 0.0)
            on_node = on_node.masked_fill(node_ends[:, at], 0.0)
        return total.float().bfloat16()

    def __str__(self) -> str:
        return "canonical sums on each rank, rounded to BF16, then added in FP32 by ascending rank and node"


@dataclass(frozen=True)
class PartialsV2:
    """DeepEP V2 without its hybrid mode. Partial sums are added in the order of each one's last slot.

    V2 adds two numbers directly and any other count from +0, so a sum of -0 and -0 stays -0. Here that is a start
    from -0, which changes nothing.
    """

    product: Literal["fused", "BF16"]
    partial: Literal["rank", "slot"]  # what one partial sum covers

    def __call__(self, slots: Slots) -> Tensor:
        active, place = slots.ids >= 0, torch.arange(slots.ids.shape[1], device=slots.ids.device)
        parts = slots.ranks if self.partial == "rank" else place.expand_as(active)
        together = (parts[:, :, None] == parts[:, None, :]) & active[:, :, None] & active[:, None, :]
        last = (together * place).amax(dim=2).masked_fill(~active, len(place))
        order = last.argsort(dim=1, stable=True)
        ends = (last == place).gather(1, order)[:, :, None]
        products = _by(last, slots.products() if self.product == "fused" else _bf16(slots.products()))
        # A lone rounded product leaves its rank untouched.
        starts = _zeros((together.sum(dim=2) <= 2).gather(1, order) & (self.product == "BF16"))[:, :, None]
        total, partial = _zeros(ends.sum(dim=1) == 2), starts[:, 0]
        for at, term in enumerate(products.unbind(1)):
            partial = torch.where(ends[:, at - 1], starts[:, at], partial) if at else partial.expand_as(term)
            partial = add_rounding_once(term, partial)
            total = torch.where(ends[:, at], _fp32(total + _bf16(partial)), total)
        return total.float().bfloat16()

    def __str__(self) -> str:
        if self.partial == "slot":
            return "products rounded to BF16, summed in FP32 in slot order, where -0 and -0 alone give -0"
        sums = "canonical sums" if self.product == "fused" else "products rounded to BF16 and summed"
        return f"{sums} on each rank, rounded to BF16, then added in FP32 in the order of each rank's last slot"


def _zeros(negative: Tensor) -> Tensor:
    return torch.zeros_like(negative, dtype=torch.float64).masked_fill_(negative, -0.0)


# What a subject may declare as its `reduction`, besides "any_order".
PROGRAMS: dict[str, Program] = {
    "canonical_v1": Chain(),
    "fp32_products": Chain(product="FP32"),
    "rounded_products": Chain(product="BF16", order="ascending expert"),
    "bf16_by_expert": Chain(product="BF16", order="ascending expert", accumulator="BF16"),
    "rank_partials": RankPartials(),
    "rank_partials_v2": PartialsV2("fused", "rank"),
    "rounded_partials_v2": PartialsV2("BF16", "rank"),
    "rounded_products_v2": PartialsV2("BF16", "slot"),
}
_ORDERS = {"slot": "slot", "reversed slot": "slot_reversed", "ascending expert": "expert", "ascending rank": "rank"}
PROGRAMS |= {
    f"{rounding.lower()}_products+{accumulator.lower()}_sum+by_{_ORDERS[order]}": chain
    for accumulator, rounding, order in product(("FP32", "BF16", "FP64"), ("fused", "FP32", "BF16"), _ORDERS)
    if (chain := Chain(rounding, order, accumulator)) not in PROGRAMS.values()  # type: ignore[arg-type]
}


def narrowed(weights: Tensor) -> Tensor:
    """FP32 routing weights, each rounded to the nearest BF16 number, with ties to even."""
    return weights.bfloat16().float()


@dataclass(frozen=True)
class Known:
    """All that a subject can declare of its sum: a `reduction`, and whether it first narrows its routing weights."""

    reduction: str
    narrows: bool = False

    def __call__(self, slots: Slots) -> Tensor:
        return PROGRAMS[self.reduction](replace(slots, weights=narrowed(slots.weights)) if self.narrows else slots)

    def __str__(self) -> str:
        return f"{'BF16' if self.narrows else 'FP32'} weights, {PROGRAMS[self.reduction]}"


# What a black box is held against.
KNOWN = [Known(name, narrows) for narrows in (False, True) for name in PROGRAMS]


def any_order(slots: Slots) -> tuple[Tensor, Tensor]:
    """The FP64 sum [T,H], and how far from it a free order may be before its last rounding.

    Sums are FP32, and a term may be rounded to BF16 twice on its way: as a product, and in one rank's partial
    sum. A lone term has nothing to be ordered against, so it gets only its product's FP32 rounding, if any.
    """
    products = slots.products()
    k = products.shape[1]
    size = products.abs().sum(dim=1)
    lone = (products != 0).sum(dim=1) <= 1
    several = size * bounds.growth(bf16=2, fp32=k + 1) + k * bounds.BF16_TINY
    alone = (size * bounds.FP32 + bounds.FP32_TINY).masked_fill(_fp32(size) == size, 0.0)
    return products.sum(dim=1), torch.where(lone, alone, several)
