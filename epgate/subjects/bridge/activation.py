"""The backward pass through SwiGLU and the router's weighting, in one step."""

import torch
from torch import Tensor

from epgate.subjects.bridge.backend import Backend
from epgate.subjects.bridge.metadata import Metadata

_ELEMENTS = 1 << 20  # widened at a time


def swiglu_backward(backend: Backend, d_post: Tensor, meta: Metadata, direct: bool) -> tuple[Tensor, Tensor, Tensor]:
    """From the unweighted gradient of `meta.post`: dz, the weighted `post` that dw2 needs, and dscore.

    dscore is [N,K] like the source tensor if `direct`, else [P] like the metadata's scores.
    """
    routes, (padded, width) = len(meta.reverse), meta.post.shape
    d_pre = torch.empty_like(meta.pre) if routes == padded else torch.zeros_like(meta.pre)
    weighted_post = torch.empty_like(meta.post)
    d_scores = meta.scores.new_zeros(meta.slot_to_row.shape if direct else (padded,))
    flat = d_scores.view(-1)
    if backend.swiglu_backward is not None:
        inputs = (d_post, meta.pre, meta.post, meta.scores, meta.reverse, meta.source if direct else None)
        backend.swiglu_backward(*inputs, d_pre, weighted_post, flat)
        return d_pre, weighted_post, d_scores
    # In FP64, because PyTorch's vector and scalar code differ in the last bit, and a row may meet either.
    step = max(1, _ELEMENTS // width)
    for first in range(0, routes, step):
        span = slice(first, min(first + step, routes))
        rows, score = meta.reverse[span], meta.scores[span, None].double()
        d, post = d_post[rows].double(), meta.post[rows].double()
        gate, up = meta.pre[rows].double().chunk(2, dim=1)
        sigmoid, weighted = gate.sigmoid(), d * score
        slopes = (up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid)
        d_pre[rows] = torch.cat([weighted * slope for slope in slopes], dim=1).bfloat16()
        weighted_post[rows] = (post * score).bfloat16()
        flat[meta.source[span] if direct else span] = (d * post).sum(dim=1).float()
    return d_pre, weighted_post, d_scores
