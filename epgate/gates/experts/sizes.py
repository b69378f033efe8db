"""The geometries that expert weights are tested at. They are few, since some kernels compile anew for each."""

from dataclasses import replace
from typing import Any

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample

MIB = 2**20
WHOLE_MODEL = 256 * MIB  # of BF16 weights; a larger model is tested as one rank's share
SHARE = {"cpu": 1536 * MIB, "cuda": 4096 * MIB}
USUAL_WORLD = 8
CPU_WORK = 2**33  # multiplications in one forward call, beyond which a gate adds no tokens on the CPU


def fitted(
    setting: CaseBuilder, hidden: int, intermediate: int, experts: int, top_k: int, tokens: int
) -> dict[str, int]:
    """The nearest sizes that the world and the subject's declared limits allow."""
    limits = setting.declared.limits
    step = limits.intermediate_multiple
    experts = min(setting.experts(experts), (limits.max_local_experts or experts) * setting.world)
    return {
        "hidden": setting.width(min(hidden, limits.max_width or hidden)),
        "intermediate": -(-intermediate // step) * step,
        "experts": experts,
        "top_k": min(top_k, experts, limits.max_top_k or top_k),
        "max_tokens": min(tokens, limits.max_tokens or tokens),
    }


def square(setting: CaseBuilder, side: int, experts: int, top_k: int, tokens: int) -> dict[str, int]:
    """H = I, where no shape check sees a transposed weight, if limits allow."""
    sizes = fitted(setting, side, side, experts, top_k, tokens)
    for _ in range(2):
        side = max(sizes["hidden"], sizes["intermediate"])
        if side <= 512:
            sizes = fitted(setting, side, side, experts, top_k, tokens)
    return sizes


def small(setting: CaseBuilder, tokens: int) -> dict[str, int]:
    """For gates that call many times."""
    return square(setting, 64, max(8, 2 * setting.world), 3, tokens)


def oblong(setting: CaseBuilder, tokens: int) -> dict[str, int]:
    """Neither weight is square, so a transposed one has another shape."""
    sizes = fitted(setting, 128, 32, 16, 4, tokens)
    while sizes["hidden"] in (sizes["intermediate"], 2 * sizes["intermediate"]):
        sizes["intermediate"] *= 2
    return sizes


def _experts_that_fit(setting: CaseBuilder) -> tuple[int, str]:
    geometry, world = setting.geometry, setting.world
    each = 6 * geometry.hidden * geometry.intermediate
    if geometry.experts * each <= WHOLE_MODEL:
        return geometry.experts, ""
    fit = max(1, SHARE[setting.device] // each)
    if world > 1:
        # CPU ranks share one machine's memory.
        local = max(1, fit // world) if setting.device == "cpu" else fit
        count = min(geometry.experts, setting.experts(max(local * world, geometry.top_k)))
        why = f"{count // world} on each rank, to fit in memory"
    else:
        ranks = USUAL_WORLD
        while geometry.experts > fit * ranks:
            ranks *= 2
        share = -(-geometry.experts // ranks)
        count = max(share, geometry.top_k)
        why = f"one rank's share at world {ranks}" + (", raised to top-k" if count > share else "")
    return count, f"tested {count} of {geometry.experts} experts: {why}" if count < geometry.experts else ""


def own_case(
    setting: CaseBuilder,
    label: str,
    draw: RoutingSample | None = None,
    sizes: dict[str, int] | None = None,
    **params: Any,
) -> Case:
    """A case at the run's own widths, with as many of its experts as fit. Its `note` goes into the receipt."""
    count, note = _experts_that_fit(setting)
    if draw is not None and note:
        draw = _restricted(draw, count, setting)
    sizes = {"experts": count, **(sizes or {})}
    if "max_tokens" in sizes:
        rows = most_rows(setting) // sizes.get("top_k", setting.geometry.top_k)
        affordable = max(setting.geometry.max_tokens, rows // setting.world)
        sizes["max_tokens"] = setting.tokens(min(sizes["max_tokens"], affordable))
    return setting.case(label, draw, sizes, note=note, **params)


def most_rows(setting: CaseBuilder) -> int:
    """In one call at the run's own widths, so that a slow CPU subject is not taken for a hung one."""
    each = 3 * setting.geometry.hidden * setting.geometry.intermediate
    return max(64, CPU_WORK // each) if setting.device == "cpu" else 2**31


def _restricted(draw: RoutingSample, count: int, setting: CaseBuilder) -> RoutingSample:
    """What a routing file sends to one block of `count` experts. Its draws take the blocks in turn."""
    first = draw.number % (setting.geometry.experts // count) * count
    load = draw.load[first : first + count] if draw.load is not None else None
    if draw.ids is not None:
        ids = [[e - first if 0 <= e - first < count else -1 for e in token] for token in draw.ids]
        if setting.declared.limits.inactive_slots:
            return replace(draw, ids=ids)
        load = [sum(token.count(expert) for token in ids) for expert in range(count)]
    return draw if load is None else replace(draw, ids=None, load=[share + 1e-9 for share in load])
