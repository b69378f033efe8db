"""A scripted batch written out in full, so that it can be cut down, kept in a file and run again."""

from collections.abc import Mapping

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from epgate.gates.core.chunks import CPU
from epgate.gates.core.context import RankContext
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.scripted import LAYOUTS, ScriptedBatch
from epgate.gates.round_trip import round_trip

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


def write_out(batch: ScriptedBatch, hidden: int) -> Tensors:
    count, k = batch.routes.ids.shape
    tokens = np.arange(count)

    def by_slot(source: rows.Rows) -> Tensor:
        return rows.rows_at(source, np.repeat(tokens, k), CPU, np.tile(np.arange(k), count)).view(count, k, hidden)

    return {
        "ranks": torch.from_numpy(np.repeat(np.arange(len(batch.routes.counts)), batch.routes.counts)),
        "expert_ids": torch.from_numpy(batch.routes.ids),
        "weights": batch.weights,
        "x": rows.rows_at(batch.x, tokens, CPU),
        "expert_outputs": by_slot(batch.outputs),
        "output_gradient": rows.rows_at(batch.grad, tokens, CPU),
        "row_gradients": by_slot(batch.row_grads),
    }


def run(context: RankContext) -> None:
    tensors, params = load_file(context.params["file"]), context.params
    batch = ScriptedBatch(
        routes=Routes(tensors["expert_ids"].numpy(), np.bincount(tensors["ranks"].numpy(), minlength=context.world)),
        weights=tensors["weights"],
        x=rows.table(tensors["x"]),
        outputs=rows.table(tensors["expert_outputs"]),
        grad=rows.table(tensors["output_gradient"]),
        row_grads=rows.table(tensors["row_gradients"]),
        exact=params["exact"],
        literal=params["literal"],
        layout=params.get("layout", LAYOUTS[0]),
    )
    round_trip(context, batch)
