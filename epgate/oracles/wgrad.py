"""A grouped weight gradient in FP64, and how far a sum in FP32 may be from it."""

import torch
from torch import Tensor

from epgate.oracles import bounds


def weight_gradient(grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, experts: slice) -> Tensor:
    """[n,H,I] for these experts: the sum over each one's rows of grad (outer) act. Later rows are no one's."""
    ends = [0, *offsets.tolist()]
    spans = (slice(ends[expert], ends[expert + 1]) for expert in range(len(offsets))[experts])
    return torch.stack([grad_rows[rows].double().T @ act_rows[rows].double() for rows in spans])


def sum_slack(size: Tensor, terms: Tensor) -> Tensor:
    """For `terms` [n] exact products and a starting value, whose magnitudes add up to `size` [n,H,I].

    Any order is allowed, and each addition may truncate, as in a tensor core, which costs two roundings.
    """
    return (
        size * torch.tensor([bounds.growth(fp32=2 * (count + 1)) for count in terms.tolist()]).double()[:, None, None]
    )
