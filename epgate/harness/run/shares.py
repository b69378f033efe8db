"""One rank's share of a model's experts, for the kinds that are given the experts' weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from epgate.gates.core.case import RoutingSample
from epgate.gates.core.footprint import HOLDS_WEIGHTS
from epgate.harness.errors import UsageError
from epgate.harness.run.request import MAX_WORLD, Request
from epgate.subjects.declaration import Declaration, Kind
from epgate.subjects.protocols import Geometry

# Where fewer bytes of weights than this do not fit, the tokens are to blame, and a smaller share is no remedy.
_NEGLIGIBLE = 256 << 20


def indivisible(experts: int, world: int) -> str | None:
    if experts % world == 0:
        return None
    fits = ", ".join(str(size) for size in range(1, MAX_WORLD + 1) if experts % size == 0)
    return f"{experts} experts cannot be shared evenly among {world} ranks. Worlds that fit: {fits}."


def candidates(kind: Kind, whole: Geometry, worlds: Sequence[int], request: Request) -> list[int]:
    """Each n to try, in order, for a share of E/n experts that all of `worlds` divide."""
    if kind not in HOLDS_WEIGHTS:
        return [1]
    if request.share:
        for world in worlds:
            if reason := indivisible(whole.experts // request.share, world):
                raise UsageError(f"With --share {request.share}, {reason}")
        return [request.share]
    found, size = [1], 6 * whole.experts * whole.hidden * whole.intermediate
    for n in range(2, whole.experts + 1):
        if size // found[-1] > _NEGLIGIBLE and not any(whole.experts % (n * world) for world in (1, *worlds)):
            found.append(n)
    return found


def routed_to(draw: RoutingSample, share: Geometry, n: int, declared: Declaration) -> RoutingSample:
    """What a routing file sends to one of the n shares. Its draws take the shares in turn."""
    if n == 1:
        return draw
    own = range(draw.number % n * share.experts, (draw.number % n + 1) * share.experts)
    if draw.ids is not None and declared.limits.inactive_slots:
        ids = [[expert - own.start if expert in own else -1 for expert in token] for token in draw.ids]
        if len(ids[0]) > share.top_k:
            ids = [sorted(token, key=lambda expert: expert < 0)[: share.top_k] for token in ids]
        return replace(draw, ids=ids)
    load = draw.load or Counter(expert for token in draw.ids or () for expert in token)
    # Every token must find top-k experts here, even where the file sends none.
    return replace(draw, ids=None, load=[load[expert] + 1e-9 for expert in own])
