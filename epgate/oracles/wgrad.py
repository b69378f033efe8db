"""A grouped weight gradient in FP64, on the device of its inputs, and how far a sum in FP32 may be from it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from epgate.oracles import bounds


def weight_gradient(grad_rows: Tensor, act_rows: Tensor, counts: Sequence[int]) -> Tensor:
    """[n,H,I]: for each of n experts, whose rows follow one another, the sum of grad (outer) act over its rows."""
    total = grad_rows.new_empty(len(counts), grad_rows.shape[1], act_rows.shape[1], dtype=torch.float64)
    for out, grad, act in zip(total, grad_rows.double().split(counts), act_rows.double().split(counts), strict=True):
        torch.mm(grad.T, act, out=out)
    return total


def sum_slack(size: Tensor, counts: Sequence[int], calls: int) -> Tensor:
    """For a starting value and `counts` exact products, added over `calls`, whose magnitudes add up to `size`.

    Any order is allowed, and each addition may truncate, as in a tensor core, which costs two roundings.
    """
    errors = [bounds.growth(fp32=2 * (count + calls)) if count else 0.0 for count in counts]
    return size * size.new_tensor(errors)[:, None, None]
