"""The probing tokens tell the known programs apart, with as few slots as can."""

import functools
import itertools

import pytest
import torch

from epgate.gates.core.check import raw
from epgate.gates.identify.tokens import PERIOD, probing_tokens
from epgate.harness.identify.fit import fit
from epgate.harness.identify.outputs import Outputs
from epgate.harness.identify.smallest import candidates
from epgate.oracles.combine import KNOWN, PROGRAMS, Known, Slots
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

EXPERTS = 64
NAMED = [name for name in PROGRAMS if "+" not in name]
ALIKE_IN_TWO_SLOTS = {
    ("rounded_products", "bf16_by_expert"),
    ("rank_partials", "rank_partials_v2"),
    ("rounded_partials_v2", "rounded_products_v2"),
}


@functools.cache
def setting(world=8, top_k=8, inactive_slots=True):
    tokens = probing_tokens(Geometry(PERIOD, EXPERTS, top_k, 32, 24), world, inactive_slots, seed=0)
    return tokens, torch.arange(EXPERTS) // (EXPERTS // world)


def output(program, tokens, homes):
    return program(Slots(tokens.terms, tokens.weights, tokens.ids, homes[tokens.ids].masked_fill(tokens.ids < 0, -1)))


def fitted(name, declared, **where):
    tokens, homes = setting(**where)
    return fit(
        tokens,
        Outputs((output(PROGRAMS[name], tokens, homes),), (0,), ()),
        homes,
        Declaration(kind="transport", reduction=declared),
    )


@pytest.mark.parametrize("inactive_slots", [True, False])
def test_no_other_known_program_passes_for_a_named_one(inactive_slots):
    tokens, homes = setting(inactive_slots=inactive_slots)
    outputs = [raw(output(program, tokens, homes)) for program in KNOWN]
    for program in NAMED:
        mine = outputs[KNOWN.index(Known(program))]
        # It differs from the plain chain only where exactly two slots are active.
        twins = not inactive_slots and program == "rounded_products_v2"
        assert sum(torch.equal(mine, other) for other in outputs) == 1 + twins, program
    assert bool((tokens.ids >= 0).all()) != inactive_slots
    assert all(len(set(ids) - {-1}) == sum(one >= 0 for one in ids) for ids in tokens.ids.tolist())


def test_one_slot_cannot_tell_programs_apart_and_all_that_fit_are_named():
    found = fitted("canonical_v1", "fp32_products", top_k=1)
    assert {"canonical_v1", "fp32_products"} <= set(found.reductions)
    assert found.as_declared


def test_rank_order_counts_only_where_there_are_ranks():
    assert fitted("rank_partials", "canonical_v1", world=16).reductions == ["rank_partials"]
    assert fitted("canonical_v1", "any_order", world=1).programs == [str(Known("canonical_v1"))]


@pytest.mark.parametrize("names", list(itertools.combinations(NAMED, 2)))
def test_the_first_candidate_has_the_fewest_slots_and_differs_alone(names):
    """Short of underflow, one slot is the same in all. Two BF16 numbers add alike in any accumulator and order."""
    tokens, homes = setting()
    first, second = (raw(output(PROGRAMS[name], tokens, homes)) for name in names)
    token, column = candidates(tokens, first != second)[0]
    assert int(tokens.active[token].sum()) == (3 if names in ALIKE_IN_TWO_SLOTS else 2)
    first, second = (output(PROGRAMS[name], tokens.isolated(token, column, PERIOD), homes) for name in names)
    if (first != second).any():
        assert (first != second).nonzero().tolist() == [[0, column]]
    else:  # in the sign of a zero, and so in the emptied columns too
        assert raw(first)[0, column] != raw(second)[0, column]
