"""A combine's gradients: the canonical programs bit for bit, and FP64 values with a bound for any other."""

import torch
from torch import Tensor

from epgate.oracles import bounds
from epgate.oracles.combine import PROGRAMS, Slots


def canonical_row_gradient(grad: Tensor, weights: Tensor) -> Tensor:
    """[n,H] and [n] -> [n,H]: the product rounded to FP32, then to BF16."""
    return (grad.double() * weights.double()[:, None]).float().bfloat16()


def canonical_weight_gradient(slots: Slots, grad: Tensor) -> Tensor:
    """[T,K]: FP32 products, padded to a power of two and added neighbour to neighbour."""
    level = slots.terms.float() * grad.float()[:, None, :]
    while level.shape[2] > 1:
        if level.shape[2] % 2:
            level = torch.nn.functional.pad(level, (0, 1))
        level = level[:, :, 0::2] + level[:, :, 1::2]
    return (level[:, :, 0] + 0.0).masked_fill(slots.ids < 0, 0.0)


def canonical_input_gradient(row_grads: Tensor, ids: Tensor) -> Tensor:
    """[T,K,H] -> [T,H]: the canonical combine with every weight 1."""
    return PROGRAMS["canonical_v1"](Slots(row_grads, torch.ones(ids.shape, device=ids.device), ids, ids))


def row_gradient(grad: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The exact product, and its slack: one FP32 rounding."""
    exact = grad.double() * weights.double()[:, None]
    return exact, exact.abs() * bounds.FP32 + bounds.FP32_TINY


def weight_gradient(slots: Slots, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The dot products, and their slack: an FP32 sum of H terms in any order. An inactive slot has none."""
    products = (slots.terms.double() * grad.double()[:, None, :]).masked_fill(slots.ids[:, :, None] < 0, 0.0)
    hidden = products.shape[2]
    slack = products.abs().sum(dim=2) * bounds.growth(fp32=hidden) + (slots.ids >= 0) * hidden * bounds.FP32_TINY
    return products.sum(dim=2), slack


def narrowed_weight_gradient(slots: Slots, grad: Tensor, exact_sums: bool) -> tuple[Tensor, Tensor]:
    """For weights that are narrowed to BF16: the middle of what is allowed, and half its width.

    Autograd rounds the sum to BF16 on its way back through the cast, and behind a BF16 multiplication it rounds each
    product too. A kernel may do neither. With `exact_sums`, FP32 adds these products without error.
    """
    total, slack = weight_gradient(slots, grad)
    rounded = (slots.terms * grad[:, None, :]).double().masked_fill(slots.ids[:, :, None] < 0, 0.0).sum(dim=2)
    slack = slack * (not exact_sums) * (1 + bounds.BF16)
    low, high = total.minimum(rounded) - slack, total.maximum(rounded) + slack
    low, high = low.minimum(low.float().bfloat16().double()), high.maximum(high.float().bfloat16().double())
    return (low + high) / 2, (high - low) / 2


def input_gradient(row_grads: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The sum over slots, and its slack. Autograd's own backward of a gather adds in BF16, so that is allowed."""
    terms = row_grads.double().masked_fill(ids[:, :, None] < 0, 0.0)
    additions = ((ids >= 0).sum(dim=1, keepdim=True) - 1).clamp(min=0)
    return terms.sum(dim=1), terms.abs().sum(dim=1) * ((1 + bounds.growth(bf16=1, fp32=1)) ** additions.double() - 1)
