"""Comparisons, and the words for what went wrong."""

from contextlib import nullcontext

import pytest
import torch

from epgate.gates.combine.diagnosis import explain_sum
from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.core.check import Bounded, Checker, NotMeasured, axes
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.core.snapshot import raw
from epgate.oracles.combine import PROGRAMS, Slots
from epgate.subjects.declaration import Declaration
from epgate.subjects.faults.transports import Transport
from epgate.subjects.protocols import Geometry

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
    want = Bounded(torch.tensor([exact]).double(), torch.tensor([slack]))
    assert check.near("combine", "out", bf16(got), want) == holds


def test_a_shape_that_would_broadcast_is_wrong(check):
    assert not check.bits("combine", "out", bf16(1.0), bf16(1.0, 1.0))
    assert not check.near("combine", "out", bf16(1.0), Bounded(torch.ones(2).double()))


@pytest.mark.parametrize(
    ("on_device", "dtype", "agrees"),
    [
        ([1.0, NAN], torch.float64, True),
        ([1 + 2.0**-50, NAN], torch.float64, True),  # another order of FP64 sums
        ([1 + 2.0**-20, NAN], torch.float64, False),
        ([1 + 2.0**-7, NAN], torch.bfloat16, False),
        ([1.0, 0.0], torch.float64, False),
        ([NAN, NAN], torch.float64, False),
    ],
)
def test_an_oracle_that_differs_between_devices_measures_nothing(check, on_device, dtype, agrees):
    with nullcontext() if agrees else pytest.raises(NotMeasured, match="other values"):
        check.confirm(torch.tensor(on_device, dtype=dtype), torch.tensor([1.0, NAN], dtype=dtype))
    assert not check.findings and not check.elements


def first_replaced(tensor, value):
    return torch.cat([value[None], tensor[1:]])


BAD_DELIVERIES = {
    "lost row": lambda rows, experts, _: (rows, first_replaced(experts, torch.tensor(-1))),
    "duplicated row": lambda rows, experts, _: (first_replaced(rows, rows[1]), first_replaced(experts, experts[1])),
    "swapped row": lambda rows, experts, _: (rows, first_replaced(experts, (experts[0] + 1) % 12)),
    "stale row": lambda rows, experts, earlier: (first_replaced(rows, earlier[0]), experts),
    "changed row": lambda rows, experts, _: (first_replaced(rows, first_replaced(rows[0], -rows[0, 0])), experts),
}


@pytest.mark.parametrize("words", BAD_DELIVERIES)
def test_the_usual_shapes_of_a_bad_delivery_are_named(context_of, words):
    class SpoilsItsSecondCall(Transport):
        def send(self, x, route):
            rows, experts, route = super().send(x, route)
            if self.calls == 1:
                self.earlier = rows
                return rows, experts, route
            return *BAD_DELIVERIES[words](rows, experts, self.earlier), route

    context = context_of(SpoilsItsSecondCall, Case("", Geometry(16, 12, 1, 8, 5), RoutingSample("balanced")))
    instance = Instance(context)
    first, second = (instance.call(batch_of(context.spec.reseeded(step))) for step in range(2))
    second.earlier = first.run()
    second.dispatch()
    assert context.check.findings[0].message.startswith(words)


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
        assert words in explain_sum(
            got, raw(got) != raw(right), slots, earlier, Declaration(kind="combine", reduction="canonical_v1")
        )
