"""Delivery admission names each breach, and where it is."""

import pytest
import torch

from epgate.subjects.kernels.delivery import DeliveryError, admit_delivery


def delivery():
    # Row 1 is padding whose junk looks like row 3's label.
    return {
        "labels": torch.tensor([[1, 1, 0, 7], [-1, 0, 0, 2], [1, 0, 1, 5], [1, 0, 0, 2]], dtype=torch.int32),
        "slot_to_row": torch.tensor([[3, 2], [0, -1]]),
        "expert_ids": torch.tensor([[2, 5], [7, -1]]),
        "rank": 1,
        "sent": torch.tensor([1, 2]),
        "received": torch.tensor([1, 2]),
    }


@pytest.mark.parametrize(
    ("names", "at", "value", "message"),
    [
        ("slot_to_row", (0, 1), -1, r"coverage: token 0, slot 1 \(expert 5\) has no row"),
        ("slot_to_row", (1, 1), 1, "coverage: token 1, slot 1 is inactive, but was given row 1"),
        ("slot_to_row", (1, 0), 4, "coverage: token 1, slot 0 claims row 4, but there are 4 rows"),
        ("slot_to_row", (1, 0), -4, "coverage: token 1, slot 0 claims row -4"),
        ("slot_to_row", (1, 0), 2, "injectivity: row 2 serves two slots: token 0, slot 1 and token 1, slot 0"),
        ("slot_to_row", (0, 0), 1, "padding: token 0, slot 0 claims row 1"),
        ("labels", (2, 0), 0, "labels: token 0, slot 1 claims row 2, whose source rank is 0, required 1"),
        ("labels", (2, 1), 1, "whose token is 1, required 0"),
        ("labels", (2, 2), 0, "whose slot is 0, required 1"),
        ("labels", (2, 3), 6, "whose expert is 6, required 5"),
        ("expert_ids", (0, 1), 2**32 + 5, "whose expert is 5, required 4294967301"),
        ("expert_ids", (1, 1), -2, "labels: token 1, slot 1 has the expert id -2"),
        ("labels", (1, 0), 1, "accounting: no slot claims row 1"),
        ("labels", (1, 0), -2, "accounting: no slot claims row 1"),
        ("received", ..., torch.tensor([2, 1]), "accounting: 1 rows were sent to rank 0, which says it returns 2"),
        ("sent received", 0, 2, "accounting: the counts add up to 4 rows, but 3 real rows"),
        ("sent received", ..., torch.tensor([-1, 4]), "accounting: -1 rows were sent"),
    ],
)
def test_each_breach(names, at, value, message):
    given = delivery()
    admit_delivery(**given)
    for name in names.split():
        given[name][at] = value
    with pytest.raises(DeliveryError, match=message):
        admit_delivery(**given)


@pytest.mark.parametrize(
    "change",
    [
        {"labels": torch.zeros(4, 4, dtype=torch.int64)},
        {"labels": torch.zeros(4, 3, dtype=torch.int32)},
        {"expert_ids": torch.zeros(4, 1, dtype=torch.int64)},
        {"received": torch.tensor([3])},
        {"sent": [1, 2]},
        {"rank": -1},
        {"rank": 2},
        {"rank": 1.0},
    ],
    ids=lambda change: next(iter(change)),
)
def test_malformed_arguments(change):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))} (is|has)"):
        admit_delivery(**delivery() | change)


def test_an_empty_delivery_is_admitted_only_if_nothing_was_sent():
    labels, slots = torch.zeros(0, 4, dtype=torch.int32), torch.zeros(0, 2, dtype=torch.int64)
    admit_delivery(labels, slots, slots, 0, torch.tensor([0]), torch.tensor([0]))
    with pytest.raises(DeliveryError, match="accounting"):
        admit_delivery(labels, slots, slots, 0, torch.tensor([1]), torch.tensor([1]))
