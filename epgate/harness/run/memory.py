"""Refuses a run that this machine's memory cannot hold, before it starts."""

from pathlib import Path

import psutil

from epgate.harness.errors import UsageError
from epgate.subjects.protocols import Geometry

RANK_BYTES = {"cpu": 50 << 20, "cuda": 500 << 20}
# For each element of a routed row: its BF16 copies on the way there and back, and the oracle's FP64 ones.
# Measured as the peak of the gates for gradients, under the worst routing.
ELEMENT_BYTES = 270


def available() -> int:
    """Free memory, or the container's limit where that is lower."""
    limits = [psutil.virtual_memory().available]
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def require(geometry: Geometry, world: int, ranks_here: int, device: str) -> None:
    rows = geometry.max_tokens * geometry.top_k * geometry.hidden * ELEMENT_BYTES
    routing = world * geometry.max_tokens * geometry.experts * 12  # every rank draws the whole world's
    needed, there = ranks_here * (RANK_BYTES[device] + rows + routing), available()
    if needed > there:
        raise UsageError(
            f"{ranks_here} ranks of {geometry.max_tokens} tokens at H={geometry.hidden}, K={geometry.top_k}, "
            f"E={geometry.experts} need about {needed / 2**30:,.1f} GiB of memory, and {there / 2**30:,.1f} GiB is "
            "available. Lower --tokens or --world."
        )
