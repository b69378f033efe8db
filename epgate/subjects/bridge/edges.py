"""The bridge's autograd nodes. Each saves its own microbatch's tensors, and nothing is shared between calls."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from epgate.subjects.bridge.activation import swiglu_backward
from epgate.subjects.bridge.gemm import Groups, Rows, multiply_rows
from epgate.subjects.bridge.metadata import Metadata, groups_of
from epgate.subjects.bridge.weight_gradients import WeightGradients
from epgate.subjects.kernels.combine import canonical_combine_v1, sum_slots


class Up(torch.autograd.Function):
    """x -> z. The gated GEMM was launched before this node was made, to keep autograd out of the GPU's idle time.

    `source` takes the gradient of `rows`, and is their values too unless those are FP8.
    """

    @staticmethod
    def forward(
        ctx: Any, _source: Tensor, weight: Tensor, rows: Rows, gradients: WeightGradients, meta: Metadata
    ) -> Tensor:
        ctx.save_for_backward(weight, meta.offsets[:-1], meta.ends, meta.slot_to_row, *rows)
        # A saved tensor may come back as a copy, without its `main_grad`.
        ctx.gradients, ctx.owner = gradients, weight
        return meta.pre.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_pre: Tensor) -> tuple[Tensor | None, Tensor | None, None, None, None]:
        weight, starts, ends, slot_to_row, *rows = ctx.saved_tensors
        groups, d_x, d_weight = Groups(starts, ends, len(d_pre)), None, None
        if ctx.needs_input_grad[0]:
            d_x = sum_slots(multiply_rows(ctx.gradients.backend, Rows(d_pre), groups, weight.mT), slot_to_row)
        if ctx.needs_input_grad[1]:
            d_weight = ctx.gradients.compute("w_gate_up", ctx.owner, Rows(d_pre), Rows(*rows), groups)
        return d_x, d_weight, None, None, None


class Carrier(torch.autograd.Function):
    """The fallback router edge: a node of its own from the source scores [N,K] to the scores by route [P]."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, meta: Metadata) -> Tensor:
        ctx.save_for_backward(meta.source)
        ctx.shape = scores.shape
        return meta.scores.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_carried: Tensor) -> tuple[Tensor, None]:
        (source,) = ctx.saved_tensors
        return _by_slot(d_carried, source, ctx.shape), None


class Down(torch.autograd.Function):
    """z -> the weighted sum for each received row. `scores` is the source tensor itself, or the carrier's [P]."""

    @staticmethod
    def forward(
        ctx: Any,
        _z: Tensor,
        scores: Tensor,
        weight: Tensor,
        gradients: WeightGradients,
        meta: Metadata,
        both: tuple[Tensor, Tensor],
    ) -> Tensor:
        ctx.save_for_backward(weight, *meta)
        ctx.gradients, ctx.owners, ctx.direct = gradients, both, scores.dim() == 2
        rows = multiply_rows(gradients.backend, Rows(meta.post), groups_of(meta), weight)
        by_slot = scores if ctx.direct else _by_slot(scores, meta.source, meta.slot_to_row.shape)
        return canonical_combine_v1(rows, meta.slot_to_row, by_slot, admitted=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None, None, None]:
        ctx.gradients.check(*ctx.owners)
        weight, *saved = ctx.saved_tensors
        meta, backend = Metadata(*saved), ctx.gradients.backend
        # Gathered once, for both GEMMs.
        groups, upstream = groups_of(meta), Rows(d_out.resolve_neg().contiguous().index_select(0, meta.gather))
        d_pre, weighted_post, d_scores = swiglu_backward(backend, upstream, weight, meta, ctx.direct)
        d_weight = None
        if ctx.needs_input_grad[2]:
            d_weight = ctx.gradients.compute("w_down", ctx.owners[1], upstream, Rows(weighted_post), groups)
        return d_pre, d_scores, d_weight, None, None, None


def _by_slot(by_route: Tensor, source: Tensor, shape: torch.Size) -> Tensor:
    return by_route.new_zeros(shape.numel()).index_put_((source,), by_route[: len(source)]).view(shape)
