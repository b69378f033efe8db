"""Batches with one term in each sum, on which a block's bounds are a few roundings wide."""

from dataclasses import replace

import numpy as np
import torch

from epgate.gates.block.batch import BlockBatch, revealing_batch, revealing_branch, scaled_branch
from epgate.gates.block.gating import IN_BF16, Columns
from epgate.gates.core.case import InputSpec
from epgate.gates.core.chunks import CPU
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.oracles.router import Router


def routed_batch(spec: InputSpec, routes: Routes) -> BlockBatch:
    """Each token's gradient lies in one column, which one of its experts writes. Its logits' gradient is one term."""
    batch, geometry, tokens = revealing_batch(spec, routes), spec.geometry, np.arange(len(routes.ids))
    if (gating := batch.routed.gating) is None:
        return batch
    logits = rows.rows_at(batch.x, tokens, CPU).double() @ gating.weight.double().T
    logits += 0.0 if gating.logit_bias is None else gating.logit_bias
    ids = Router(gating.recipe, logits, gating.bias, IN_BF16).choice(geometry.top_k)
    return _with_one_column(batch, ids[tokens, tokens % geometry.top_k] % geometry.hidden, geometry.hidden)


def shared_batch(spec: InputSpec, routes: Routes) -> BlockBatch:
    """The routed experts give zero, and the shared one a constant, which only its gate multiplies."""
    batch, hidden = revealing_batch(spec, routes), spec.geometry.hidden
    shared = batch.shared and revealing_branch(batch.shared, Columns(spec, len(routes.ids)))
    batch = replace(batch, routed=scaled_branch(batch.routed, 0.0), shared=shared)
    return _with_one_column(batch, torch.arange(len(routes.ids)) % hidden, hidden)


def _with_one_column(batch: BlockBatch, columns: torch.Tensor, hidden: int) -> BlockBatch:
    return replace(batch, grad=rows.table(torch.nn.functional.one_hot(columns, hidden)))
