"""The gates' own communication. A plan is a property of all ranks, and a weight row may be memory that they share."""

import torch
import torch.distributed as dist

from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import RankContext


def total(context: RankContext, counts: Ints) -> Ints:
    """The sum over all ranks. It is also a barrier, for the device too."""
    if context.device.type == "cuda":
        torch.cuda.synchronize(context.device)
    mine = torch.tensor(counts)
    # A peer that the subject brought down shows here first.
    return context.call("dispatch", _total, context, mine).numpy()


def barrier(context: RankContext) -> None:
    total(context, torch.zeros(1, dtype=torch.int64).numpy())


def _total(context: RankContext, mine: torch.Tensor) -> torch.Tensor:
    if "cpu" not in dist.get_backend_config(context.group):
        mine = mine.to(context.device)
        dist.all_reduce(mine, group=context.group)
        return mine.cpu()
    # Through one rank: gloo's all-reduce sends R squared messages.
    table = mine.new_empty(context.world if context.rank == 0 else 0, len(mine))
    dist.gather(mine, list(table.unbind()) or None, group=context.group, group_dst=0)
    summed = table.sum(dim=0)
    dist.broadcast(summed, group=context.group, group_src=0)
    return summed
