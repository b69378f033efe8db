"""How far some gates can get within a subject's limits. No torch, as `verify` asks too."""

import math
from collections.abc import Collection

from epgate.subjects.declaration import Capacity, Limits

FIRST_WRAP = 2**30  # BF16 elements, which are 2^31 bytes
WIDEST, MOST_SLOTS = 16384, 32  # what a case grows to where it may have no more tokens


def subgroup_size(world: int, worlds: Collection[int] | None) -> int | None:
    """The largest groups that this world splits into evenly, of the sizes `worlds` that a subject takes."""
    return max((size for size in range(1, world) if world % size == 0 and size in (worlds or (size,))), default=None)


def widest(limits: Limits) -> int:
    most = min(WIDEST, limits.max_width or WIDEST)
    return max(limits.widths) if limits.widths else max(most // limits.width_multiple, 1) * limits.width_multiple


def most_rows(limits: Limits, world: int, tokens: int) -> int:
    """That one rank sends or receives, when every rank has these tokens."""
    experts = limits.max_experts or MOST_SLOTS * world
    local = min(limits.max_local_experts or experts, max(experts // world, 1))
    top_k = min(MOST_SLOTS, limits.max_top_k or MOST_SLOTS, local * world)
    return max(tokens * top_k, int(tokens * senders_kept(limits, world)) * min(top_k, local))


def senders_kept(limits: Limits, world: int) -> float:
    """When all routes go to one rank: how many ranks' worth of them it is sure to keep."""
    return min(world, limits.capacity.factor or 0) if limits.capacity else world


def _never_full(limits: Limits, capacity: Capacity, world: int) -> bool:
    """Whether no routing within the limits puts more routes into one queue than it has room for."""
    experts = min(limits.max_experts or math.inf, (limits.max_local_experts or math.inf) * world)
    by_rank = capacity.per.endswith("rank")
    slots = min(MOST_SLOTS, limits.max_top_k or MOST_SLOTS, experts / world) if by_rank else 1
    most = (limits.max_tokens or math.inf) * slots * (1 if capacity.per.startswith("sender-") else world)
    return (capacity.factor or 0) >= (world if by_rank else experts) or (capacity.rows or 0) >= most


def why_moot(gate: str, kind: str, limits: Limits, world: int) -> str | None:
    """Why this gate can show nothing here. It then never passes, and is required only by name."""
    if gate == "subgroups" and subgroup_size(world, limits.worlds) == 1:
        return f"world {world} splits only into single ranks, which show nothing of how a group's ranks find each other"
    if gate == "capacity" and limits.capacity and _never_full(limits, limits.capacity, world):
        return f"at world {world}, no routing within its declared limits goes past its capacity"
    # The other kinds have weights or a buffer of rows, which no number of tokens bounds.
    if gate == "large-offsets" and kind == "transport" and limits.max_tokens:
        elements = most_rows(limits, world, limits.max_tokens) * widest(limits)
        if elements <= FIRST_WRAP:
            return f"within its declared limits a rank's rows have {elements:,} elements, and do not pass 2^31 bytes"
    return None
