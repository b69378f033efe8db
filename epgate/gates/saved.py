"""A batch written out in full, so that it can be cut down, kept in a file and run again."""

from collections.abc import Mapping

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from epgate.gates import fields
from epgate.gates.batch import Batch
from epgate.gates.core.context import RankContext
from epgate.gates.round_trip import round_trip
from epgate.gates.routing import Routes

# One entry for each of the world's G tokens, sorted by `ranks`.
Tensors = Mapping[str, Tensor]


def layout(tokens: int, top_k: int, hidden: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {
        "ranks": ((tokens,), torch.int64),
        "expert_ids": ((tokens, top_k), torch.int64),
        "weights": ((tokens, top_k), torch.float32),
        "x": ((tokens, hidden), torch.bfloat16),
        "expert_outputs": ((tokens, top_k, hidden), torch.bfloat16),
        "output_gradient": ((tokens, hidden), torch.bfloat16),
        "row_gradients": ((tokens, top_k, hidden), torch.bfloat16),
    }


def write_out(batch: Batch, hidden: int) -> Tensors:
    count, k = batch.routes.ids.shape
    tokens = np.arange(count)
    routes = np.repeat(tokens, k), np.tile(np.arange(k), count)
    return {
        "ranks": torch.from_numpy(np.repeat(np.arange(len(batch.routes.counts)), batch.routes.counts)),
        "expert_ids": torch.from_numpy(batch.routes.ids),
        "weights": batch.weights,
        "x": batch.x(tokens, 0 * tokens),
        "expert_outputs": batch.outputs(*routes).view(count, k, hidden),
        "output_gradient": batch.grad(tokens, 0 * tokens),
        "row_gradients": batch.row_grads(*routes).view(count, k, hidden),
    }


def run(trial: RankContext) -> None:
    tensors = load_file(trial.params["file"])
    batch = Batch(
        Routes(tensors["expert_ids"].numpy(), np.bincount(tensors["ranks"].numpy(), minlength=trial.world)),
        tensors["weights"],
        fields.table(tensors["x"][:, None]),
        fields.table(tensors["expert_outputs"]),
        fields.table(tensors["output_gradient"][:, None]),
        fields.table(tensors["row_gradients"]),
        exact=trial.params["exact"],
        literal=trial.params["literal"],
    )
    round_trip(trial, batch)
