"""How much host memory this process may still take."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of cgroups: its folder, and the files with a group's limit and use.
_CGROUPS = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}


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
