"""Is it right on both sides of tile sizes and narrow-integer limits?

The numbers of tokens and rows are asked here. The widths and the numbers of experts are each driver's own.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from epgate.gates.core.case import Case, CaseBuilder, InputSpec, RoutingSample
from epgate.gates.core.catalogue import gate_of
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import batch_of, driver_of, run_case
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import dealt, routes_for, routes_of
from epgate.gates.inputs.sizes import fitted, model_widths, most_rows
from epgate.subjects.protocols import ceil_div

# Each pair is for kinds without experts, and for those with, whose calls cost more.
TOKENS = (1, 2, 3, 16, 17, 33, 63, 65, 127, 128, 129, 255, 256, 257), (1, 3, 129)  # T = K and T = H hide a transpose
TOKENS_ON_ONE_RANK = (513, 1025, 2049, 4097, 32769), (1025,)
ROWS_FOR_ONE_EXPERT = (1, 127, 128, 129, 255, 256, 257, 2049, 32769, 65537), (4099, 65539)
ROWS_ROUND_TILES = (1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513, 1025)
PAST_ONE_CHUNK = 2**16 + 37  # tokens: serving code cuts its work at 65,536, and a short last chunk goes wrong
MOST_ELEMENTS = {"cpu": 2**25, "cuda": 2**29}  # on one rank; only a subject that takes no narrow rows comes near it
MOST_ROWS_WITH_GRADIENTS = 2**15 + 65


def cases(builder: CaseBuilder) -> Iterator[Case]:
    driver = driver_of(builder.declared.kind)
    routings = gate_of("boundaries", builder.declared.kind).routings or ()
    if not builder.declared.limits.unequal_tokens:  # every rank then has as many tokens as the heavy one
        routings = tuple(routing for routing in routings if routing != "uneven")
    listed = [*driver.own_cases("boundaries", builder)]
    for routing, case in _counts(builder):
        if routing == builder.routing or (routing not in routings and builder.routing == routings[0]):
            listed.append(case if routing == "balanced" else replace(case, draw=RoutingSample(routing)))
    for case in listed:
        yield replace(case, params={**case.params, "wants": False}) if driver.backward_in_own_gate else case


def _counts(builder: CaseBuilder) -> Iterator[tuple[str, Case]]:
    """Each case with the routing that it belongs under."""
    driver, world, limits = driver_of(builder.declared.kind), builder.world, builder.declared.limits
    narrow, geometry, costly = driver.sizes("boundaries", builder), builder.geometry, driver.has_experts

    def case(
        routing: str, label: str, serving: bool = False, params: Any = None, /, **sizes: int
    ) -> list[tuple[str, Case]]:
        sizes = {**narrow, **sizes}
        rows = sizes["max_tokens"] * (world if routing == "hot-expert" else sizes["top_k"])
        serving = serving or rows > MOST_ROWS_WITH_GRADIENTS
        found = builder.case(label, sizes=sizes, wants=not serving, serving=serving, **(params or {}))
        return [(routing, found)] * (rows * sizes["hidden"] <= MOST_ELEMENTS[builder.device])

    for tokens in TOKENS[costly]:
        yield from case("balanced", f"T={tokens}", max_tokens=tokens)
    yield from case("balanced", f"T={builder.tokens(300)}, no gradients", True, max_tokens=builder.tokens(300))

    if driver.chooses_experts:  # so only the number of tokens is the gate's to choose
        for tokens in sorted({builder.tokens(tokens) for tokens in (1025, PAST_ONE_CHUNK)}):
            yield "balanced", builder.case(f"T={tokens}", sizes={**narrow, "max_tokens": tokens}, wants=True)
        return

    for rows in ROWS_FOR_ONE_EXPERT[costly]:
        sizes = {"top_k": 1, "max_tokens": ceil_div(rows, world)}
        yield from case("hot-expert", f"{rows} rows for one expert", False, {"total": rows}, **sizes)
    if costly:
        yield from (("balanced", one) for one in _round_tiles(builder))
    if world > 1 or not costly:
        roomy = fitted(builder, 16, narrow["intermediate"], max(64, world * geometry.top_k), geometry.top_k, 1)
        for tokens in sorted({min(geometry.max_tokens, 24), builder.tokens(129)}):
            label = f"every route on one rank, {tokens} tokens each"
            yield from case("hot-expert", label, **{**roomy, "max_tokens": tokens})

    if limits.inactive_slots:
        yield from case("dropped-slots", f"inactive slots, T={builder.tokens(257)}", max_tokens=builder.tokens(257))
        many = builder.tokens(ceil_div(1025, world) if costly else 1025)
        yield from case("dropped-slots", "inactive slots among many tokens", not costly, max_tokens=many)
        for top_k in sorted({1, min(33, limits.max_top_k or 33)}):
            sizes = fitted(builder, 16, narrow["intermediate"], max(top_k, 2 * world), top_k, 9)
            yield from case("dropped-slots", f"inactive slots, K={top_k}", **sizes)

    one: dict[str, Any] = {"heavy": True}
    for tokens in sorted({builder.tokens(tokens) for tokens in TOKENS_ON_ONE_RANK[costly]}):
        top_k = narrow["top_k"] if tokens < 2**15 else 1
        yield from case("uneven", f"{tokens} tokens on one rank", False, one, max_tokens=tokens, top_k=top_k)
    # Whatever its rows' width, and with gradients.
    sizes = {**narrow, "max_tokens": builder.tokens(PAST_ONE_CHUNK), "top_k": min(2, narrow["top_k"])}
    yield (
        "uneven",
        builder.case(f"{sizes['max_tokens']} tokens on one rank, K={sizes['top_k']}", sizes=sizes, wants=True, **one),
    )
    if not costly:  # a message of 6 MB, which may go in chunks
        wide = {"hidden": builder.width(2049), "max_tokens": builder.tokens(513)}
        yield from case("uneven", "many wide rows on one rank", True, one, **wide)
    yield from case(
        "uneven", "a few tokens in a large capacity", False, {"heavy": False}, max_tokens=builder.tokens(1000)
    )


def _round_tiles(builder: CaseBuilder) -> Iterator[Case]:
    """At the run's own widths, where the tiles are those that production gets."""
    sizes, world = {**model_widths(builder, 1), "top_k": 1}, builder.world
    most = min((builder.declared.limits.max_tokens or 2**31) * world, most_rows(builder))
    groups: list[list[int]] = [[]]
    for rows in (rows for rows in ROWS_ROUND_TILES if rows <= most):
        if len(groups[-1]) == sizes["experts"] or sum(groups[-1]) + rows > most:
            groups.append([])
        groups[-1].append(rows)
    for rows_of in groups:
        label, tokens = f"{rows_of[0]} to {rows_of[-1]} rows an expert", ceil_div(sum(rows_of), world)
        yield builder.case(label, sizes={**sizes, "max_tokens": tokens}, rows=rows_of, wants=True)


def batch(spec: InputSpec) -> Batch:
    params, geometry, rng = spec.case.params, spec.geometry, np.random.default_rng(spec.seed)
    if "rows" in params:
        experts = np.sort(rng.permutation(geometry.experts)[: len(params["rows"])])
        ids = np.repeat(experts, params["rows"])
        if not spec.declared.limits.unequal_tokens:  # the last expert takes what evens the ranks out
            ids = np.pad(ids, (0, -len(ids) % spec.world), mode="edge")
        routes = dealt(rng.permutation(ids)[:, None], spec.world)
    elif "total" in params:
        routes = routes_for(spec, dealt(np.arange(params["total"]), spec.world).counts)
    elif "heavy" in params:
        counts = 1 + np.arange(spec.world) % min(3, geometry.max_tokens)
        counts[-1] = geometry.max_tokens if params["heavy"] else counts[-1]
        routes = routes_for(spec.routed("balanced"), counts)
    else:
        routes, last = routes_of(spec), geometry.experts - 1
        if len(routes.ids) and routes.ids[-1, 0] >= 0 and last not in routes.ids:
            routes.ids[-1, 0] = last  # however many experts there are, the last one has a row
    return batch_of(spec, routes=routes)


def run(context: RankContext) -> None:
    run_case(context, batch(context.spec))
