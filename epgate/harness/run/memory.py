"""How much memory a set of ranks needs on this node."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from epgate.gates.core.footprint import footprint
from epgate.harness.ranks import launched
from epgate.subjects.declaration import Kind
from epgate.subjects.protocols import Geometry, ceil_div

# What an idle rank takes.
_HOST_BYTES = {"cpu": 50 << 20, "cuda": 500 << 20}
_GPU_CONTEXT_BYTES = 600 << 20


@dataclass(frozen=True)
class Memory:
    """Bytes on this node's host, and on one of its GPUs. `plan --json` prints it."""

    host: int
    host_free: int
    device_per_rank: int = 0
    device: int = 0  # for all the ranks that share a GPU
    device_free: int | None = None  # None where there is no GPU

    @property
    def shortage(self) -> str | None:
        """What does not fit, in words."""
        for what, needed, free in (("", self.host, self.host_free), ("GPU ", self.device, self.device_free)):
            if free is not None and needed > free:
                return f"about {gib(needed)} of {what}memory, and {gib(free)} is available"
        return None


def gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"


@dataclass(frozen=True)
class Node:
    """The machine on which a request is planned."""

    device: str
    host_free: int
    gpus_free: Sequence[int] = ()

    def memory_for(self, kind: Kind, world: int, cases: Sequence[tuple[Geometry, bool]]) -> Memory:
        """What the largest of some cases needs. Each is given as its geometry, and whether it runs backward."""
        here = min(world, int(os.environ["LOCAL_WORLD_SIZE"])) if launched.world() else world
        prints = [footprint(kind, geometry, world, self.device, backward) for geometry, backward in set(cases)]
        if self.device == "cpu":
            most = max((one.host + one.tensors for one in prints), default=0)
            return Memory(here * (_HOST_BYTES["cpu"] + most), self.host_free)
        host = here * (_HOST_BYTES["cuda"] + max((one.host for one in prints), default=0))
        per_rank = _GPU_CONTEXT_BYTES + max((one.tensors for one in prints), default=0)
        sharing = ceil_div(here, len(self.gpus_free) or here)
        return Memory(host, self.host_free, per_rank, sharing * per_rank, min(self.gpus_free[:here], default=None))
