"""When one rank's input is bad, do all ranks refuse, and is the transport fit for use afterwards?"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from epgate.gates.common.shapes import require_refusal
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.inputs.sizes import at_most

WRONGS: dict[str, Callable[[Tensor], Tensor]] = {
    "x": lambda x: x.float(),
    "expert_ids": lambda ids: torch.full_like(ids, 2**20),
    "weights": lambda weights: weights.flatten(),
    "rows": lambda rows: torch.cat([rows, rows.new_zeros(1, rows.shape[1])]),
}


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for number, name in enumerate(WRONGS):
        rank = -number % builder.world
        yield builder.case(f"bad {name} on rank {rank} alone", sizes=at_most(builder, 128), name=name, rank=rank)


def run(context: RankContext) -> None:
    instance, batch, bad = Instance(context), batch_of(context.spec), context.params["name"]
    call = instance.call(batch)
    if context.rank == context.params["rank"]:
        call.present = lambda name, tensor: WRONGS[name](tensor) if name == bad else tensor
    require_refusal(call, bad)
    instance.call(batch).run()
