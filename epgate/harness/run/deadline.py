"""The default deadline of a case, which grows with its size."""

import os

from epgate.gates.core.footprint import HOLDS_WEIGHTS
from epgate.subjects.declaration import Kind
from epgate.subjects.protocols import Geometry

LEAST_SECONDS = 60.0
# What one busy core does in a second, backward pass and checks included, with a wide margin.
_ROUTED_ELEMENTS = 1e6
_WEIGHT_ELEMENTS = 5e6
_MULTIPLICATIONS = 3e8
_GPU_SPEED = 100  # in cores


def work_seconds(kind: Kind, geometry: Geometry, world: int, device: str) -> float:
    """A generous estimate of the time that a correct subject and its checks need for one case."""
    routed = world * geometry.max_tokens * geometry.top_k * geometry.hidden
    seconds = routed / _ROUTED_ELEMENTS
    if kind in (*HOLDS_WEIGHTS, "block"):
        weights = 3 * geometry.experts * geometry.hidden * geometry.intermediate
        seconds += weights / _WEIGHT_ELEMENTS + 3 * routed * geometry.intermediate / _MULTIPLICATIONS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container may have less than the cores that it sees, so no more than four are counted on.
    return seconds / (_GPU_SPEED if device == "cuda" else min(world, cores, 4))


def default_deadline(kind: Kind, geometry: Geometry, world: int, device: str) -> float:
    return LEAST_SECONDS + round(work_seconds(kind, geometry, world, device))
