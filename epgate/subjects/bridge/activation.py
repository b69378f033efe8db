"""The backward pass through the down projection, SwiGLU and the router's weighting, in one step."""

import torch
from torch import Tensor

from epgate.subjects.bridge.backend import Backend
from epgate.subjects.bridge.gemm import Rows, multiply_rows
from epgate.subjects.bridge.metadata import Metadata, groups_of

_ELEMENTS = 1 << 20  # widened at a time


def swiglu_backward(
    backend: Backend, d_out: Rows, w_down: Tensor, meta: Metadata, direct: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """From the output's gradient: dz, the weighted `post` that dw2 needs, and dscore.

    dscore is [N,K] like the source tensor if `direct`, else [P] like the metadata's scores.
    """
    routes, (padded, width) = len(meta.reverse), meta.post.shape
    d_pre = torch.empty_like(meta.pre) if routes == padded else torch.zeros_like(meta.pre)
    weighted_post = torch.empty_like(meta.post)
    d_scores = meta.scores.new_zeros(meta.slot_to_row.shape if direct else (padded,))
    flat, groups = d_scores.view(-1), groups_of(meta)
    if backend.swiglu_backward is not None:
        product = (*d_out, groups.starts, groups.ends, w_down.mT)
        indices = (meta.scatter, meta.reverse, meta.source if direct else None)
        backend.swiglu_backward(*product, meta.pre, meta.scores, *indices, d_pre, weighted_post, flat)
        backend.ran("grouped GEMM", backend.native)
        return d_pre, weighted_post, d_scores
    d_post = multiply_rows(backend, d_out, groups, w_down.mT)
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
