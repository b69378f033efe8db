"""Is it right on both sides of tile and narrow-integer limits?"""

from collections.abc import Collection, Iterator

import numpy as np

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.sizes import fitted, most_rows, own_case, small
from epgate.gates.experts.whole import whole_problem
from epgate.gates.routing import Ints, Routes, dealt
from epgate.subjects.protocols import Geometry

# H, I, E, K, and tokens in the world. Equal sizes hide exchanged axes from a shape check.
SHAPES = (
    (64, 32, 64, 2, 64),
    (1, 1, 4, 3, 65),
    (127, 33, 6, 3, 31),
    (257, 129, 3, 3, 17),
    (72, 1032, 3, 2, 33),
    (8200, 8, 3, 2, 9),
    (16, 8, 1032, 2, 48),
    (16, 8, 40, 33, 40),
    (16, 8, 1, 1, 1),
    (33, 17, 2, 1, 600),
)
ROWS = (1, 2, 7, 8, 9, 0, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513, 1025)
# Past what FP16 counts, then past 16-bit indices of either sign.
MANY_ROWS = ((4099, 3), (5, 65539, 7))
MOST_VALUES = 2**25  # of x; the oracle holds a dozen copies in FP64


def cases(setting: CaseBuilder) -> Iterator[Case]:
    world, seen = setting.world, []
    shapes = [fitted(setting, *shape[:4], -(-shape[4] // world)) for shape in SHAPES]
    for sizes in (small(setting, -(-129 // world)), *shapes):
        if sizes not in seen:
            seen.append(sizes)
            yield setting.case(
                ", ".join(f"{n}={size}" for n, size in zip("HIEKT", sizes.values(), strict=True)), None, sizes
            )

    most = (setting.declared.limits.max_tokens or 2**31) * world
    rows = [count for count in ROWS if count <= min(most, most_rows(setting) - world)]
    sizes = {"top_k": 1, "max_tokens": -(-sum(rows) // world)}
    yield own_case(setting, "rows of an expert round each tile size", sizes=sizes, rows=rows)
    for counts in MANY_ROWS:
        sizes = fitted(setting, 16, 8, 4, 1, -(-sum(counts) // world))
        if sum(counts) <= most and sum(counts) * sizes["hidden"] <= MOST_VALUES:
            label = f"{max(counts)} rows for one expert"
            yield setting.case(label, None, sizes, rows=list(counts), forward_only=max(counts) > 2**15)
    if setting.declared.limits.inactive_slots:
        yield setting.case(
            "inactive slots among many tokens", RoutingSample("dropped-slots"), small(setting, -(-1025 // world))
        )
    if world > 1:
        yield own_case(setting, "the whole world's tokens on one rank", RoutingSample("hot-expert"), one_rank=True)


def row_counts(geometry: Geometry, world: int, wanted: list[int], rng: np.random.Generator) -> Iterator[Ints]:
    """[E] for each call: experts get these numbers of rows, in as few calls as E and `max_tokens` allow."""
    wanted = [count for count in wanted if count <= geometry.max_tokens * world]  # a failing case may be shrunk
    while wanted:
        fit = int((np.cumsum(wanted[: geometry.experts]) <= geometry.max_tokens * world).sum())
        counts = np.zeros(geometry.experts, np.int64)
        counts[np.sort(rng.permutation(geometry.experts)[:fit])] = wanted[:fit]
        yield counts
        wanted = wanted[fit:]


def _routings(bench: Bench) -> Iterator[Routes]:
    if wanted := bench.trial.params.get("rows"):
        rng = np.random.default_rng(bench.trial.seed)
        for counts in row_counts(bench.geometry, bench.world, wanted, rng):
            yield dealt(rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None], bench.world)
        return
    routes, last = bench.routes(), bench.geometry.experts - 1
    if bench.trial.params.get("one_rank"):
        if bench.trial.declared.limits.inactive_slots:
            routes.ids[bench.homes[routes.ids] != bench.world - 1] = -1
    else:
        # However many experts there are, the last one has a row.
        routes.ids[-1, 0] = routes.ids[-1, 0] if last in routes.ids[-1] else last
    yield routes


def run(trial: RankContext, wants: Collection[str] = ()) -> None:
    bench = Bench(trial)
    for number, routes in enumerate(_routings(bench)):
        Call(bench, whole_problem(trial.geometry, routes, trial.seed + number), wants).solve()
        trial.tick()
