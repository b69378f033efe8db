"""Is every token's output the weighted sum of its own experts, at the model's real sizes?"""

from collections.abc import Iterator
from dataclasses import replace

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.driver import run_case
from epgate.gates.experts.form import is_plain
from epgate.gates.inputs.routing import covering_tokens
from epgate.gates.inputs.sizes import fitted, most_rows
from epgate.subjects.protocols import Geometry, ceil_div

MORE_TOKENS = 96  # in the world, so that an expert has more than a few rows
_EXACT_TERMS = 10  # wired into one column of a token; more may add up past the 8 bits of BF16

run = run_case


def cases(builder: CaseBuilder, draws: int = 2) -> Iterator[Case]:
    geometry, world = builder.geometry, builder.world
    few = builder.routing in ("all-empty", "starved-rank", "idle-rank") and world == 1
    for draw in builder.draws(1 if few else draws + (builder.routing == "dropped-slots")):
        more = min(MORE_TOKENS, most_rows(builder) // geometry.top_k) // world
        tokens = max(geometry.max_tokens, more if draw.number == 1 and not builder.file_draws else 0)
        yield builder.case(f"draw {draw.number}", draw, {"max_tokens": builder.tokens(tokens)})
    if builder.routing == "balanced" or builder.file_draws:
        yield builder.case("normal values", values="ordinary")
    quantised = geometry.format != "bf16"
    if (quantised or not is_plain(geometry)) and (builder.routing in ("balanced", "hot-expert") or builder.file_draws):
        yield builder.case("few terms, on both sides of every bend", values="sparse")
    if builder.routing == "balanced" and quantised:  # serving kernels have tiles of their own for these
        for tokens in sorted({1, builder.tokens(2)}):
            yield builder.case(f"T={tokens}", None, {"max_tokens": tokens})
            yield builder.case(f"T={tokens}, in several scale blocks", None, fitted(builder, 384, 256, 4, 2, tokens))
    if builder.routing == "balanced":
        yield from _covering_cases(builder, "every weight", alone=False)
        if _slots_hide_a_weight(geometry):
            yield from _covering_cases(builder, "every weight alone", alone=True)


def _covering_cases(builder: CaseBuilder, values: str, alone: bool) -> Iterator[Case]:
    needed = covering_tokens(builder.geometry, alone)
    tokens = builder.tokens(max(builder.geometry.max_tokens, ceil_div(needed, builder.world)))
    for number in range(ceil_div(needed, tokens * builder.world)):
        case = builder.case(values, RoutingSample("balanced", number), {"max_tokens": tokens}, values=values)
        yield replace(case, label=f"{values}, part {number + 1}") if number else case


def _slots_hide_a_weight(geometry: Geometry) -> bool:
    """Whether a token's slots together may be off by as much as one misread weight moves them."""
    terms = geometry.top_k * ceil_div(geometry.intermediate, geometry.hidden)
    return terms > _EXACT_TERMS and geometry.top_k > 1 and not geometry.weight_on_input
