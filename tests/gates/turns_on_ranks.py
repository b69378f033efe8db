"""Run by test_turns.py on real ranks."""

import time

import torch
import torch.distributed as dist

from epgate.gates.core import turns
from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import run_case
from epgate.harness.ranks.conformance import declaration_of
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.all_to_all import AllToAll


def run_rank(rank, folder):
    case = Case("hot", Geometry(16, 8, 2, 8, 5), RoutingSample("hot-expert"), {"wants": True})
    declared, world, cpu = declaration_of(AllToAll, {}), dist.get_world_size(), torch.device("cpu")

    def context_for(seed):
        return RankContext(case, seed, rank, world, cpu, dist.group.WORLD, declared, AllToAll, {}, lambda: None, True)

    turns.MOST_SECONDS = 200
    if rank == 1:
        time.sleep(0.3)
        (folder / "done").touch()
    turns.wait_for(context_for(0), [1], "dispatch")
    assert (folder / "done").exists()

    # A whole case, in which the busy rank reports at all three points.
    turns.LEAST_ELEMENTS = 1
    run_case(context := context_for(1))
    assert context.check.elements and not context.check.findings
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    for stage in ("dispatch", "combine", "backward"):
        assert any(store.check([f"turn/1/0/{stage}/{peer}"]) for peer in range(world))

    # A rank that never reports holds up no one for good.
    turns.MOST_SECONDS = 0.2
    if rank != 1:
        turns.wait_for(context_for(2), [1], "dispatch")
