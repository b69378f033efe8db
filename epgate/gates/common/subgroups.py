"""Does it keep to the group that it was given, and to its rank in that group?

The job is split into several groups, each with data of its own, and all work at once. Code that forgets `group=`, or
takes the global rank for the group's, then talks to the wrong ranks. Groups of one rank can show such a fault,
but not that there is none, so at a prime world the mode either fails or is not measured.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch.distributed as dist

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import NotMeasured, RankContext
from epgate.gates.core.driver import Instance, batch_of, driver_of
from epgate.gates.core.reach import subgroup_size
from epgate.subjects.lifetime import run_cleanups
from epgate.subjects.protocols import round_up


def cases(builder: CaseBuilder) -> Iterator[Case]:
    if size := subgroup_size(builder.world, builder.declared.limits.worlds):
        sizes = {**builder.geometry.sizes, **driver_of(builder.declared.kind).sizes("subgroups", builder)}
        # As many experts on each rank as the whole job has, which the world then divides too.
        experts = round_up(max(sizes["experts"] * size // builder.world, sizes["top_k"]), builder.world)
        for split in ("consecutive", "strided")[: 1 + (size > 1)]:
            label = f"{builder.world // size} groups of {size} {split} ranks"
            yield builder.case(label, sizes={**sizes, "experts": experts}, size=size, split=split)


def run(context: RankContext) -> None:
    size, ranks = context.params["size"], np.arange(context.world)
    table = ranks.reshape(-1, size) if context.params["split"] == "consecutive" else ranks.reshape(size, -1).T
    if callable(unavailable := getattr(context.subject_class, "subgroups_unavailable", None)):
        reason = context.call("setup", unavailable, context.device.type, context.world)
        if reason:
            raise NotMeasured(str(reason))
    # A process may hold only one buffer of some libraries, whichever group it is for.
    context.call("close", run_cleanups)
    groups = [dist.new_group(members.tolist()) for members in table]
    number, rank = (int(index[0]) for index in np.nonzero(table == context.rank))
    inner = replace(context, seed=context.spec.reseeded(number).seed, rank=rank, world=size, group=groups[number])
    inner.check = context.check
    instance = Instance(inner)
    for context.check.step, routing in enumerate(("balanced", "uneven", "skewed")):
        instance.call(batch_of(inner.spec.routed(routing).reseeded(context.check.step)), wants=True).run()
        context.tick()
    instance.close()
    context.call("close", run_cleanups)
