"""What a tolerance test would see of a `wgrad` subject. It is no gate, and judges nothing."""

import torch
from torch import Tensor

from epgate.gates.core.case import RoutingSample
from epgate.gates.core.context import RankContext
from epgate.gates.experts.problem import rows_by_expert
from epgate.gates.routing import route
from epgate.gates.wgrad.ledger import ordinary_rows
from epgate.oracles.wgrad import weight_gradient


def plain_run(trial: RankContext) -> list[tuple[Tensor, Tensor]]:
    """(got, FP64 reference) on the CPU, for one call on random balanced rows into a buffer of zeros."""
    geometry, device = trial.geometry, trial.device
    counts = rows_by_expert(route(RoutingSample("balanced"), geometry, 1, trial.seed).ids, geometry.experts)
    rows = ordinary_rows(geometry, counts, trial.seed)
    out = torch.zeros(geometry.experts, geometry.hidden, geometry.intermediate, device=device)
    inputs = (tensor.to(device, copy=True) for tensor in (rows.grad, rows.act, rows.offsets))
    trial.call("backward", trial.open().accumulate, *inputs, out)
    return [(out.cpu(), weight_gradient(rows.grad, rows.act, counts.tolist()))]
