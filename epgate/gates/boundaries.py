"""Is it right on both sides of tile sizes and narrow-integer limits?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from epgate.gates.batch import Batch, routes_of, sharp_batch
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import RankContext
from epgate.gates.flight import BOTH
from epgate.gates.round_trip import round_trip
from epgate.gates.routing import Routes

WIDTHS = (7, 8, 17, 33, 63, 64, 65, 127, 129, 255, 257, 513, 1024, 1032, 2049, 4100, 8200)
TOKENS = (1, 2, 16, 17, 33, 63, 65, 127, 128, 129, 255, 256, 257)
TOKENS_ON_ONE_RANK = (513, 1025, 2049, 4097, 32769, 65537)
ROWS_FOR_ONE_EXPERT = (1, 127, 128, 129, 255, 256, 257, 2049, 32769, 65537)
TOP_KS = (1, 2, 5, 9, 16, 17, 33)
LOCAL_EXPERTS = (1, 3, 130, 260)
NARROW = 16
MOST_ELEMENTS = 2**25  # on one rank; only a subject that takes no narrow rows comes near it
MOST_ROWS_WITH_GRADIENTS = 2**15 + 1
MANY_WIDE_ROWS = {"max_tokens": 513, "hidden": 2049}  # a message of 6 MB, which may go in chunks


def cases(setting: CaseBuilder) -> Iterator[Case]:
    world, limits = setting.world, setting.declared.limits
    small = {"hidden": setting.width(NARROW), "top_k": min(3, limits.max_top_k or 3), "max_tokens": 5}
    small["experts"] = setting.experts(max(2 * world, 6))

    def case(label: str, tokens: str = "even", serving: bool = False, /, **sizes: int) -> Iterator[Case]:
        sizes = {**small, **sizes}
        most_rows = sizes["max_tokens"] * (world if setting.routing == "hot-expert" else sizes["top_k"])
        if most_rows * sizes["hidden"] <= MOST_ELEMENTS:
            wants = () if serving or most_rows > MOST_ROWS_WITH_GRADIENTS + world else BOTH
            yield setting.case(label, sizes=sizes, tokens=tokens, wants=wants)

    if setting.routing == "hot-expert":
        for rows in ROWS_FOR_ONE_EXPERT:
            yield from case(f"{rows} rows for one expert", str(rows), top_k=1, max_tokens=-(-rows // world))
        geometry = setting.geometry
        roomy = {"experts": max(geometry.experts, world * geometry.top_k), "top_k": geometry.top_k}
        for tokens in sorted({geometry.max_tokens, setting.tokens(129)}):
            yield from case(f"every route on one rank, {tokens} tokens each", max_tokens=tokens, **roomy)
    elif setting.routing == "dropped-slots":
        yield from case(f"T={setting.tokens(257)}", max_tokens=setting.tokens(257))
        yield from case(f"T={setting.tokens(1025)}, no gradients", "even", True, max_tokens=setting.tokens(1025))
        for top_k in sorted({1, min(TOP_KS[-1], limits.max_top_k or TOP_KS[-1])}):
            yield from case(f"K={top_k}", top_k=top_k, max_tokens=9, experts=setting.experts(max(top_k, 2 * world)))
    elif setting.routing == "uneven":
        for tokens in sorted({setting.tokens(tokens) for tokens in TOKENS_ON_ONE_RANK}):
            top_k = small["top_k"] if tokens < 2**15 else 1
            yield from case(f"{tokens} tokens on one rank", "one", max_tokens=tokens, top_k=top_k)
        hidden, tokens = setting.width(MANY_WIDE_ROWS["hidden"]), setting.tokens(MANY_WIDE_ROWS["max_tokens"])
        yield from case("many wide rows on one rank", "one", True, hidden=hidden, max_tokens=tokens)
        yield from case("a few tokens in a large capacity", "few", max_tokens=setting.tokens(1000))
    else:
        for hidden in limits.widths or sorted({setting.width(hidden) for hidden in WIDTHS}):
            yield from case(f"H={hidden}", hidden=hidden)
        for tokens in sorted({*TOKENS, small["top_k"]}):  # with T = K or T = H, no shape shows a transpose
            yield from case(f"T={tokens}", max_tokens=tokens)
        tokens = setting.tokens(300)
        yield from case(f"T={tokens}, no gradients", "even", True, max_tokens=tokens)
        for top_k in sorted({min(top_k, limits.max_top_k or top_k) for top_k in TOP_KS}):
            yield from case(f"K={top_k}", top_k=top_k, experts=setting.experts(max(top_k, 2 * world)))
        if setting.declared.kind == "transport":
            for local in sorted({min(local, limits.max_local_experts or local) for local in LOCAL_EXPERTS}):
                sizes = {"experts": local * world, "top_k": min(small["top_k"], local * world), "max_tokens": 40}
                yield from case(f"{local} experts a rank", **sizes)


def batch(scene: InputSpec) -> Batch:
    spread, geometry = scene.case.params["tokens"], scene.case.geometry
    if spread == "even":
        return sharp_batch(scene)
    counts = 1 + np.arange(scene.world) % min(3, geometry.max_tokens)
    if spread == "one":
        counts[-1] = geometry.max_tokens
    elif spread != "few":
        counts = np.array([len(part) for part in np.array_split(np.arange(int(spread)), scene.world)])
    # Drawn as one rank's batch, which is linear in the tokens that there are, then dealt out.
    draw = scene.case.draw if spread.isdigit() else replace(scene.case.draw, routing="balanced")
    whole = replace(scene.case, geometry=replace(geometry, max_tokens=int(counts.sum())), draw=draw)
    return sharp_batch(scene, Routes(routes_of(replace(scene, case=whole, world=1)).ids, counts))


def run(trial: RankContext) -> None:
    round_trip(trial, batch(trial.scene))
