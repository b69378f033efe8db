"""The combine oracles against exact rational arithmetic."""

from fractions import Fraction

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from epgate.gates.inputs.witnesses import FAMILIES, witnesses
from epgate.oracles.combine import PROGRAMS, Slots, any_order
from epgate.oracles.fma import add_rounding_once

quick = settings(max_examples=400, derandomize=True, deadline=None, database=None)


def nearest(value, bits):
    """Ties to even, with subnormals. Python rounds a Fraction that way."""
    if not value:
        return Fraction(0)
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, -126) - bits + 1)
    return round(value / spacing) * spacing


def fp32(value):
    return nearest(value, 24)


def bf16(value):
    return nearest(value, 8)


def numbers(bits, low, high):
    return st.builds(lambda m, e: m * 2.0 ** (e - bits), st.integers(1 - 2**bits, 2**bits - 1), st.integers(low, high))


def fused(row, weight, total):
    pair = torch.tensor([row * weight, total], dtype=torch.float64)
    return float(add_rounding_once(pair[:1], pair[1:]))


@quick
@given(numbers(8, -70, 30), numbers(24, -70, 30), numbers(24, -125, 40))
@example(205.0, 5237765 * 2.0**-54, 1 + 2.0**-8)
def test_the_fused_add_rounds_the_exact_sum_once(row, weight, total):
    assert fused(row, weight, total) == fp32(Fraction(row) * Fraction(weight) + Fraction(total))


# 2^30 + 1 and 2^30 - 1 as 8 bits times 24: half an FP32 step, and a part that FP64 loses.
@quick
@given(st.sampled_from([(205, 5237765), (99, 10845877)]), st.integers(2**23, 2**24 - 1), st.booleans(), st.booleans())
def test_a_sum_that_fp64_puts_on_a_midpoint_goes_to_the_right_side(factors, total, negative, subtracts):
    sign = -1 if negative else 1
    row, weight, total = sign * factors[0], (-1) ** subtracts * factors[1] * 2.0**-31, float(sign * total)
    assert fused(row, weight, total) == fp32(Fraction(row) * Fraction(weight) + Fraction(total))


def test_the_known_counterexample_to_going_through_fp64():
    ids = torch.tensor([[0, 1]])
    weights = torch.tensor([[1 + 2.0**-8, 5237765 * 2.0**-54]])
    slots = Slots(torch.tensor([[[1.0], [205.0]]]).bfloat16(), weights, ids, ids)
    assert float(slots.products().sum().float().bfloat16()) == 1.0
    assert float(PROGRAMS["canonical_v1"](slots)) == 1.0078125


def by_hand(name, routes):
    """`routes` are (expert, rank, exact product), in slot order."""

    def chain(products, narrow=fp32):
        total = Fraction(0)
        for product in products:
            total = narrow(total + product)
        return bf16(total)

    by_expert = [bf16(fp32(product)) for _, _, product in sorted(routes, key=lambda route: route[0])]
    if "+" in name:
        product, accumulator, order = (part.split("_")[0] for part in name.replace("by_", "").split("+"))
        roundings = {
            "fused": Fraction,
            "fp32": fp32,
            "bf16": lambda value: bf16(fp32(value)),
            "fp64": lambda value: Fraction(float(value)),
        }
        if order != "slot":
            routes = sorted(routes, key=lambda route: route[order == "rank"])
        total = Fraction(0)
        for *_, term in routes[:: -1 if name.endswith("reversed") else 1]:
            total = roundings[accumulator](total + roundings[product](term))
        return bf16(fp32(total))
    if name == "rank_partials":
        on_rank = [chain(product for _, at, product in routes if at == rank) for rank in range(16)]
        return chain([chain(on_rank[:8]), chain(on_rank[8:])])
    rounded = [(rank, bf16(fp32(product))) for _, rank, product in routes]
    by_last_slot = [*dict.fromkeys(rank for rank, _ in reversed(rounded))][::-1]
    return {
        "rank_partials_v2": chain(chain(p for _, at, p in routes if at == rank) for rank in by_last_slot),
        "rounded_partials_v2": chain(chain(p for at, p in rounded if at == rank) for rank in by_last_slot),
        "rounded_products_v2": chain(product for _, product in rounded),
        "canonical_v1": chain(product for *_, product in routes),
        "fp32_products": chain(fp32(product) for *_, product in routes),
        "rounded_products": chain(by_expert),
        "bf16_by_expert": chain(by_expert, lambda total: bf16(fp32(total))),
    }[name]


def crafted(family, top_k=6, hidden=12):
    terms, weights = witnesses(family, 5, top_k, hidden, seed=1)
    ids = torch.rand(5, 64, generator=torch.Generator().manual_seed(2)).argsort(dim=1)[:, :top_k]
    ids[0, 1], terms[0, 1], weights[0, 1] = -1, float("nan"), float("inf")
    return Slots(terms, weights, ids, ids // 4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_program_is_what_its_description_says(name):
    for family in FAMILIES:
        slots = crafted(family, hidden=2 if "+" in name else 12)
        got = PROGRAMS[name](slots).tolist()
        for token, (ids, weights) in enumerate(zip(slots.ids.tolist(), slots.weights.tolist(), strict=True)):
            for column, terms in enumerate(slots.terms[token].T.tolist()):
                routes = zip(ids, terms, weights, strict=True)
                routes = [(e, e // 4, Fraction(term) * Fraction(weight)) for e, term, weight in routes if e >= 0]
                assert got[token][column] == by_hand(name, routes), (family, token, column)


@pytest.mark.parametrize(
    ("name", "negative"),
    [
        ("rank_partials_v2", [False, True, False, False, True, False]),
        ("rounded_partials_v2", [False, True, False, False, True, False]),
        ("rounded_products_v2", [False, True, True, False, False, False]),
    ],
)
def test_deepep_v2_keeps_a_negative_zero_only_in_a_sum_of_two(name, negative):
    ranks = torch.tensor([[0, -1, -1], [0, -1, 1], [0, 0, -1], [0, 1, 2], [0, 1, 0], [-1, -1, -1]])
    terms = torch.full((6, 3, 1), -(2.0**-133), dtype=torch.bfloat16)
    out = PROGRAMS[name](Slots(terms, torch.full((6, 3), 2.0**-8), ranks, ranks))
    assert (out == 0).all() and out.signbit().flatten().tolist() == negative


@pytest.mark.parametrize(
    "name, legal",
    [("canonical_v1", True), ("fp32_products", True), ("rounded_products", True), ("bf16_by_expert", False)],
)
def test_the_bound_takes_fp32_sums_and_no_bf16_accumulator(name, legal):
    inside = []
    for family in FAMILIES:
        slots = crafted(family, top_k=8, hidden=64)
        (exact, slack), got = any_order(slots), PROGRAMS[name](slots)
        inside.append(((exact - slack).bfloat16() <= got).all() and (got <= (exact + slack).bfloat16()).all())
    assert all(inside) == legal
