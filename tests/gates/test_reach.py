"""`large-offsets` has a case exactly where a subject's limits let an offset wrap."""

import itertools

import pytest

from epgate.gates.common import large_offsets
from epgate.gates.core.case import CaseBuilder, InputSpec
from epgate.gates.core.reach import FIRST_WRAP, why_moot
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

OTHERS = [
    {},
    {"max_top_k": 11, "widths": (2048, 8192)},
    {"max_width": 7936, "max_local_experts": 4},
    {"max_experts": 64},
    {"unequal_tokens": False},
    {"capacity": {"per": "sender-expert", "keeps": "first", "factor": 1.25}},
    {"capacity": {"per": "rank", "keeps": "first", "rows": 64}, "max_top_k": 8},
]


def listed(kind, world, **limits):
    declared = Declaration(kind=kind, limits=limits)
    cases = large_offsets.cases(CaseBuilder(Geometry(128, 64, 8, 32, 24), world, "cuda", declared, "balanced"))
    return declared, [case for case in cases if not declared.limits.excludes(case.geometry, world, "cuda")]


def test_a_transport_has_cases_unless_the_gate_is_moot():
    moot = []
    for world, tokens, limits in itertools.product((1, 2, 8, 16), (24, 128, 256, 1024, 4096, 2**16), OTHERS):
        declared, cases = listed("transport", world, max_tokens=tokens, **limits)
        moot.append(why_moot("large-offsets", "transport", declared.limits, world))
        assert bool(cases) != bool(moot[-1]), (world, tokens, limits)
    assert any(moot) and not all(moot)


@pytest.mark.parametrize(("world", "tokens", "reach"), [(16, 4096, 2**32), (8, 4096, 2**32), (8, 512, FIRST_WRAP)])
def test_few_tokens_are_made_up_for_by_width_slots_and_senders(world, tokens, reach):
    declared, cases = listed("transport", world, max_tokens=tokens)
    case = next(case for case in cases if case.label.startswith("rows"))
    routes, size = large_offsets._batch(InputSpec(case, world, 0, declared)).routes, case.geometry
    received = routes.rows_by_expert(size.experts).reshape(world, -1).sum(axis=1).max()
    assert received * size.hidden == case.params["largest"] > reach
    assert routes.counts.max() == tokens and ("past 2^32" in case.label) == (reach == 2**32)


@pytest.mark.parametrize("kind", ["experts", "combine", "wgrad"])
def test_a_case_that_reaches_no_limit_is_left_out(kind):
    _, cases = listed(kind, 1, max_tokens=256)
    assert cases and not [case.label for case in cases if case.label.startswith(("rows", "slots", "activations"))]
