"""The geometries that gates choose for themselves, within what the world and a subject's declared limits allow."""

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.driver import Sizes
from epgate.subjects.protocols import ceil_div, round_up

_FEW_EXPERTS = 16
_CPU_WORK = 2**33  # multiplications in one forward call, beyond which a gate adds no tokens on the CPU


def fitted(builder: CaseBuilder, hidden: int, intermediate: int, experts: int, top_k: int, tokens: int) -> Sizes:
    """The nearest sizes that are allowed."""
    limits = builder.declared.limits
    experts = min(builder.experts(experts), (limits.max_local_experts or experts) * builder.world)
    experts = min(experts, max((limits.max_experts or experts) // builder.world, 1) * builder.world)
    return {
        "hidden": builder.width(min(hidden, limits.max_width or hidden)),
        "intermediate": round_up(intermediate, limits.intermediate_multiple),
        "experts": experts,
        "top_k": min(top_k, experts, limits.max_top_k or top_k),
        "max_tokens": builder.tokens(tokens),
    }


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{letter}={size}" for letter, size in zip("HIEKT", sizes.values(), strict=True))


def square(builder: CaseBuilder, side: int, experts: int, top_k: int, tokens: int) -> Sizes:
    """H = I, where no shape check sees a transposed weight, if limits allow."""
    sizes = fitted(builder, side, side, experts, top_k, tokens)
    for _ in range(2):
        side = max(sizes["hidden"], sizes["intermediate"])
        if side <= 512:
            sizes = fitted(builder, side, side, experts, top_k, tokens)
    return sizes


def small(builder: CaseBuilder, tokens: int) -> Sizes:
    """For gates that call many times. There are few such shapes, since some kernels compile anew for each."""
    return square(builder, 64, max(8, 2 * builder.world), 3, tokens)


def oblong(builder: CaseBuilder, tokens: int) -> Sizes:
    """No expert weight is square, so a transposed one has another shape."""
    sizes = fitted(builder, 128, 32, 16, 4, tokens)
    while sizes["hidden"] in (sizes["intermediate"], 2 * sizes["intermediate"]):
        sizes["intermediate"] *= 2
    return sizes


def at_most(builder: CaseBuilder, tokens: int) -> Sizes:
    """The run's own geometry, with no more than these tokens a rank."""
    return {"max_tokens": min(builder.geometry.max_tokens, tokens)}


def model_widths(builder: CaseBuilder, tokens: int) -> Sizes:
    """The run's own H, I and K with few experts, for questions that all experts answer alike.

    `tokens` is for the whole world.
    """
    geometry = builder.geometry
    experts = min(geometry.experts, builder.experts(max(_FEW_EXPERTS, 2 * geometry.top_k)))
    tokens = min(tokens, max(most_rows(builder) // geometry.top_k, 8))
    return {"experts": experts, "max_tokens": builder.tokens(ceil_div(tokens, builder.world))}


def most_rows(builder: CaseBuilder) -> int:
    """In one call at the run's own widths, where the gate and not the user chooses the tokens."""
    each = 3 * builder.geometry.hidden * builder.geometry.intermediate
    return max(64, _CPU_WORK // each) if builder.device == "cpu" else 2**31
