"""Is the subject right on the tensors of a real run?

A case's `files` hold them under a saved case's names, and its `span` says which of their tokens it takes.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.capture.calls import run_captured
from epgate.gates.core.case import InputSpec
from epgate.gates.core.chunks import CPU
from epgate.gates.core.context import RankContext
from epgate.gates.core.snapshot import fingerprints
from epgate.gates.experts.batch import ExpertBatch, ordinary_batch
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.held import Held
from epgate.gates.inputs.routing import Routes, dealt
from epgate.gates.inputs.saved import BY_TOKEN, read_in
from epgate.gates.inputs.scripted import ScriptedBatch
from epgate.gates.transport import wire


def batch(spec: InputSpec) -> Batch:
    params, geometry, kind = spec.case.params, spec.geometry, spec.declared.kind
    whole, span = Held(params["files"]), np.arange(*params["span"])
    own = {name: whole[name][slice(*params["span"])] for name in BY_TOKEN if name in whole}
    if (slot := params.get("slot")) is not None:
        own["expert_ids"] = own["expert_ids"].masked_fill(torch.arange(geometry.top_k) != slot, -1)
    if kind == "router" or "output_gradient" not in own:
        # From the run's seed and the token's place in the file, so that a part of a batch gets the same.
        width = geometry.top_k if kind == "router" else geometry.hidden
        own["output_gradient"] = rows.rows_at(rows.normal(spec.seed, width), span, CPU)
    counts = dealt(span, spec.world).counts
    own["ranks"] = torch.from_numpy(np.repeat(np.arange(spec.world), counts))
    if kind in ("transport", "combine"):
        return _scripted(spec, own, Routes(own["expert_ids"].numpy(), counts))
    if kind in ("router", "block"):
        own = {name: tensor for name, tensor in own.items() if name not in ("expert_ids", "weights")}
    found = read_in(Held(params["files"], own), spec)
    if params.get("seeded") and isinstance(found, ExpertBatch):
        seeded = ordinary_batch(spec, found.routes)
        return replace(found, experts=seeded.experts, biases=seeded.biases, encoding=seeded.encoding)
    return found


def run(context: RankContext) -> None:
    run_captured(context, batch(context.spec))


def _scripted(spec: InputSpec, own: dict[str, Tensor], routes: Routes) -> ScriptedBatch:
    """An expert returns its row with the columns turned, which keeps the real sizes and outliers."""
    x, grad, is_transport = own["x"], own["output_gradient"], spec.declared.kind == "transport"
    first = np.arange(len(x))
    if is_transport:
        # Real tokens repeat, and an expert cannot tell whose a repeated row is. So such tokens get the same answer
        # from it, and no gradient, which would differ by their routing weights.
        keys = fingerprints(wire.encode(spec.declared.wire, x)).numpy()
        _, firsts, which, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
        first, grad = firsts[which], grad.masked_fill(torch.from_numpy(counts[which] > 1)[:, None], 0.0)
    ids = rows.anywhere(own["expert_ids"])

    def turned(values: Tensor) -> rows.Rows:
        source = rows.renumbered(rows.table(values.nan_to_num(0.0, 0.0, 0.0)), first)

        def by_expert(tokens: Tensor, slots: Tensor) -> Tensor:
            columns = torch.arange(values.shape[1], device=tokens.device) + ids(tokens.device)[tokens, slots][:, None]
            return source(tokens, slots).gather(1, (columns + 1) % values.shape[1])

        return by_expert

    return ScriptedBatch(
        routes=routes,
        weights=own["weights"],
        x=rows.table(x),
        grad=rows.table(grad),
        outputs=rows.table(own["expert_outputs"]) if "expert_outputs" in own and not is_transport else turned(x),
        row_grads=turned(own["output_gradient"]),
        literal=True,
        layout="by expert",
    )
