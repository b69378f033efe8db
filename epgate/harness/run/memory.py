"""How much memory a set of ranks needs on this node, and how much there is."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from epgate.gates.core.footprint import footprint
from epgate.harness.ranks import launched
from epgate.subjects.declaration import Kind
from epgate.subjects.protocols import Geometry, ceil_div

# What an idle rank takes.
_HOST_BYTES = {"cpu": 50 << 20, "cuda": 500 << 20}
_GPU_CONTEXT_BYTES = 600 << 20
# For each version of cgroups: its folder, and the files with a group's limit and use.
_CGROUPS = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}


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


def free_host_memory(root: Path = Path("/")) -> int:
    """The machine's free memory, or what this process's cgroups have left where that is less."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_headroom(root)]))


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """For this process's cgroup and each one above it: Slurm sets its limit on the job, not on the task."""
    own = root / "proc/self/cgroup"
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        for version in _CGROUPS.keys() & controllers.split(","):
            for group in (Path(path), *Path(path).parents):
                folder = root / "sys/fs/cgroup" / version / group.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # no such group is visible, or its limit is "max"
                    limit, used = (int((folder / name).read_text()) for name in _CGROUPS[version])
                    stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                    # The page cache counts as used, but is given up on demand.
                    cached = (stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
                    yield limit - used + sum(map(int, cached))
