"""Comparisons, and the words for what went wrong."""

import pytest
import torch

from epgate.gates.core.check import Checker, axes, raw
from epgate.gates.diagnosis import explain_delivery, explain_sum
from epgate.oracles.combine import PROGRAMS, Slots

NAN = float("nan")


def bf16(*values):
    return torch.tensor(values).bfloat16()


@pytest.fixture
def check():
    return Checker(torch.device("cpu"))


def test_bits_tell_the_zeros_apart_and_name_the_place(check):
    assert check.bits("combine", "out", bf16(NAN, 1.0), bf16(NAN, 1.0))
    assert not check.bits("combine", "out", bf16([1.0, -0.0]), bf16([1.0, 0.0]), axes("token", "column"))
    assert [found.message for found in check.findings] == [
        "out at token 0, column 1: actual 0x8000 (-0), expected 0x0000 (0); 1 of 2 differ"
    ]
    assert check.elements == 4


@pytest.mark.parametrize(
    "got, exact, slack, holds",
    [(1.0, 1.003, 0.0, True), (1.0, 1.004, 0.0, False), (NAN, 1.0, 9.0, False), (1.0, NAN, 9.0, False),
     (NAN, NAN, NAN, True), (2.0, 1.0, NAN, False), (2.0, 1.0, float("inf"), False)],
)  # fmt: skip
def test_a_bound_never_lets_nan_through(check, got, exact, slack, holds):
    assert check.near("combine", "out", bf16(got), torch.tensor([exact]).double(), torch.tensor([slack])) == holds


def test_a_shape_that_would_broadcast_is_wrong(check):
    assert not check.bits("combine", "out", bf16(1.0), bf16(1.0, 1.0))
    assert not check.near("combine", "out", bf16(1.0), torch.ones(2).double(), 0.0)


@pytest.mark.parametrize(
    "tokens, experts, words",
    [([0], [5], "lost row: b"), ([0, 1, 1], [5, 6, 6], "duplicated row: b"), ([0, 1], [6, 5], "swapped row: a"),
     ([0, 2], [5, 6], "stale row"), ([0, 3], [5, 6], "changed row")],
)  # fmt: skip
def test_the_usual_shapes_of_a_bad_delivery_are_named(tokens, experts, words):
    rows = bf16([1.0, 2.0], [3.0, 4.0], [7.0, 8.0], [3.0, 9.0])
    assert words in explain_delivery(rows[tokens], experts, rows[:2], [(0, 5), (1, 6)], "ab", rows[2:3])


def test_the_usual_shapes_of_a_bad_sum_are_named():
    torch.manual_seed(0)
    ids = torch.arange(4).repeat(3, 1)
    slots, canonical = (
        Slots(torch.randn(3, 4, 64).bfloat16(), torch.rand(3, 4) + 0.5, ids, ids),
        PROGRAMS["canonical_v1"],
    )
    right, earlier = canonical(slots), torch.randn(3, 64).bfloat16()

    def weighted(weights):
        return canonical(Slots(slots.terms, weights, ids, ids))

    for got, words in (
        (PROGRAMS["rounded_products"](slots), 'reduction = "rounded_products"'),
        (right * 4, "constant factor of 4"),
        (right.flip(0), "Swapped"),
        (earlier, "Stale"),
        (weighted(slots.weights * torch.tensor([1, 1, 0, 1])), "Lost row: slot 2"),
        (weighted(slots.weights * torch.tensor([1, 2, 1, 1])), "Duplicated row: slot 1"),
        (weighted(slots.weights.flip(1)), "wrong weights"),
        (right * NAN, "NaN where a number is due"),
    ):
        assert words in explain_sum(got, raw(got) != raw(right), slots, earlier)
