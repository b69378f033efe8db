"""The gates' own communication. A plan is a property of all ranks, and a weight row may be memory that they share."""

import torch
import torch.distributed as dist

from epgate.gates.core.context import RankContext
from epgate.gates.routing import Ints


def total(trial: RankContext, counts: Ints) -> Ints:
    """The sum over all ranks. It is also a barrier, for the device too."""
    if trial.device.type == "cuda":
        torch.cuda.synchronize(trial.device)
    mine = torch.tensor(counts)
    # A peer that the subject brought down shows here first.
    return trial.call("dispatch", _total, trial, mine).numpy()


def barrier(trial: RankContext) -> None:
    total(trial, torch.zeros(1, dtype=torch.int64).numpy())


def _total(trial: RankContext, mine: torch.Tensor) -> torch.Tensor:
    if "cpu" not in dist.get_backend_config(trial.group):
        mine = mine.to(trial.device)
        dist.all_reduce(mine, group=trial.group)
        return mine.cpu()
    # Through one rank: gloo's all-reduce sends R squared messages.
    table = mine.new_empty(trial.world if trial.rank == 0 else 0, len(mine))
    dist.gather(mine, list(table.unbind()) or None, group=trial.group, group_dst=0)
    summed = table.sum(dim=0)
    dist.broadcast(summed, group=trial.group, group_src=0)
    return summed
