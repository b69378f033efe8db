"""Sums in DeepEP's layout, where the experts of a rank give one row for each token."""

import torch
from torch import Tensor

from epgate.oracles.combine import PROGRAMS, Slots
from epgate.oracles.fma import add_rounding_once


def rank_sum(slots: Slots) -> Tensor:
    """BF16 [T,H]: what one rank's experts make of these slots. It is never -0, which a sum may or may not keep."""
    return PROGRAMS["canonical_v1"](slots) + 0.0


def summed_on_ranks(slots: Slots) -> Slots:
    """What is left for the transport to add: each `rank_sum` in its rank's first slot, zeros, and weights of 1."""
    first = (slots.ranks[:, :, None] == slots.ranks[:, None, :]).to(torch.uint8).argmax(dim=2)
    products = slots.products()
    sums = torch.zeros_like(products)
    for term, slot in zip(products.split(1, dim=1), first.unbind(1), strict=True):
        place = slot[:, None, None].expand_as(term)
        sums.scatter_(1, place, add_rounding_once(term, sums.gather(1, place)))
    return Slots(sums.float().bfloat16() + 0.0, torch.ones_like(slots.weights), slots.ids, slots.ranks)
