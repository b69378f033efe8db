"""On the crafted inputs, every neighbouring program must give other bits."""

from itertools import combinations

import pytest
import torch

from epgate.gates.core.check import raw
from epgate.gates.inputs.scripted import WITNESS_TOKENS
from epgate.gates.inputs.witnesses import FAMILIES, witnesses
from epgate.oracles.combine import KNOWN, PROGRAMS, Known, Slots


def crafted(top_k, seed, families=FAMILIES, hidden=128):
    made = [witnesses(family, WITNESS_TOKENS, top_k, hidden, seed) for family in families]
    terms, weights = (torch.cat(parts) for parts in zip(*made, strict=True))
    ids = torch.rand(len(terms), 64, generator=torch.Generator().manual_seed(seed)).argsort(dim=1)[:, :top_k]
    return Slots(terms, weights, ids, ids // 8)


@pytest.mark.parametrize("top_k, seed", [(4, 0), (8, 1), (10, 2)])
def test_no_known_program_passes_for_a_named_one(top_k, seed):
    slots = crafted(top_k, seed)
    outputs = {program: raw(program(slots)) for program in KNOWN}
    for declared in (Known(name) for name in PROGRAMS if "+" not in name):
        alike = [other.reduction for other in KNOWN if other != declared and outputs[other].equal(outputs[declared])]
        # These two differ only where exactly two slots are active.
        assert alike == ["bf16_products+fp32_sum+by_slot"] * (declared.reduction == "rounded_products_v2"), declared


@pytest.mark.parametrize("top_k", [2, 3, 8, 10, 16])
@pytest.mark.parametrize("seed", range(3))
def test_any_two_slots_exchanged_show(top_k, seed):
    slots, canonical = crafted(top_k, seed, ["residual", "cancelling"]), PROGRAMS["canonical_v1"]
    want = raw(canonical(slots))
    for first, second in combinations(range(top_k), 2):
        order = list(range(top_k))
        order[first], order[second] = second, first
        exchanged = Slots(slots.terms[:, order], slots.weights[:, order], slots.ids, slots.ranks)
        assert not raw(canonical(exchanged)).equal(want), (first, second)


@pytest.mark.parametrize("top_k", [2, 8])
def test_an_fma_imitated_in_fp64_shows(top_k):
    slots = crafted(top_k, 0, ["double-rounding"])
    total = torch.zeros(len(slots.terms), 128)
    for product in slots.products().unbind(1):
        total = (total.double() + product).float()
    assert (raw(total.bfloat16()) != raw(PROGRAMS["canonical_v1"](slots))).all()
