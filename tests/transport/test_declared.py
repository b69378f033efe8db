"""Transports that narrow, drop, need equal tokens or have DeepEP's layout, on two real ranks."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from epgate.gates.core.catalogue import modes
from epgate.gates.core.reach import why_moot
from epgate.harness.errors import UsageError
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.run.advice import with_advice
from epgate.subjects.declaration import Declaration
from epgate.subjects.faults.combines import Combine
from epgate.subjects.faults.everyday import Dropping
from epgate.subjects.faults.transports import Transport
from tests.transport.more_faults import FAULTS

MAIN = ["delivery/starved-rank", "gradients/balanced", "gradients/dropped-slots", "swiglu/skewed", "capacity"]
SOUND = {
    **dict.fromkeys(["Narrowing", "Dropping", "TokenRows"], MAIN),
    "DroppingLayer": ["capacity", "forward/skewed", "arithmetic"],
    "NarrowingCombine": ["arithmetic", "gradients/balanced"],
    "EqualTokens": [*MAIN, "invariance"],
    **dict.fromkeys(["DeepSpeed", "AnyOfAFixedNumber", "StaticLinks", "SharedExpert", "SharedRank"], ("capacity",)),
    **dict.fromkeys(["TokenRowsAny", "TokenRowsShared"], ("capacity", "swiglu/skewed")),
}
SAID = {
    "NarrowsUndeclared": 'declare limits = {"fp32_routing_weights": False}',
    "NeverNarrows": "consistent with FP32 weights, although it declares",
    "TokenRowsNarrowOnTheWire": 'declare limits = {"fp32_routing_weights": False}',
    "TokenRowsUndeclared": 'declare features = ("token-rows",)',
    "DropsUndeclared": 'declare limits = {"capacity": {"per": "sender-expert", "keeps": "first", "factor": 1.25}}',
    "LayerDropsUndeclared": 'limits = {"capacity": {"per": "sender-expert", "keeps": "first", "factor": 1.25}}',
    "DropsTooMuch": "Dropped too much: expert",
    "DropsHalfARoute": "Past its capacity: expert",
    "DropsTheFirst": 'not those that "keeps": "first" drops',
    "CountsTokens": "dropped() counts",
}


def test_sound_ones_pass_faults_fail_and_failures_name_the_line_to_add(on_ranks, tmp_path):
    asked = SOUND | dict.fromkeys(SAID, ("delivery/balanced", "forward/balanced", "capacity"))
    assert on_ranks(Path(__file__).with_name("declared_ranks.py"), 2, json.dumps(asked)) == 2
    found = json.loads((tmp_path / "found.json").read_text())
    assert {name: found[name] for name in SOUND if found[name]} == {}
    assert [name for name in FAULTS if not found[name]] == []
    assert {name: found[name] for name, words in SAID.items() if words not in found[name]} == {}


def test_equal_tokens_bar_two_routings_and_no_gate():
    plain, equal = (modes("transport", limits, ("in-flight",), "cpu") for limits in ({}, {"unequal_tokens": False}))
    assert {mode.routing for mode in equal if mode.barred_by} == {"uneven", "idle-rank"}
    assert {mode.gate.name for mode in equal if not mode.barred_by} == {mode.gate.name for mode in plain}


@pytest.mark.parametrize(
    ("gate", "routing", "world", "earlier", "named"),
    [
        ("delivery", "idle-rank", 2, [("delivery", "balanced", "passed")], '{"unequal_tokens": False}'),
        ("delivery", "idle-rank", 1, [], None),
        ("delivery", "uneven", 2, [("delivery", "balanced", "failed")], None),
        ("sequence", "uneven", 2, [("delivery", "uneven", "passed")], None),
        ("delivery", "dropped-slots", 1, [], '{"inactive_slots": False}'),
        ("subgroups", "balanced", 4, [("delivery", "balanced", "passed")], '{"subgroups": False}'),
        ("subgroups", "balanced", 4, [("delivery", "balanced", "failed")], None),
    ],
)
def test_a_limit_is_named_only_where_it_would_explain_the_failure(gate, routing, world, earlier, named):
    results = [SimpleNamespace(gate=one, routing=under, verdict=verdict) for one, under, verdict in earlier]
    said = with_advice("it hung", gate, routing, "transport", world, results)
    assert said.endswith(f"declare limits = {named}") if named else said == "it hung"


@pytest.mark.parametrize(
    ("capacity", "limits", "moot"),
    [
        ({"per": "rank", "factor": 2}, {}, [1, 2]),
        ({"per": "expert", "factor": 2}, {}, []),
        ({"per": "sender-expert", "rows": 64}, {"max_tokens": 64}, [1, 2, 4]),
        ({"per": "expert", "rows": 64}, {"max_tokens": 32}, [1, 2]),
    ],
)
def test_a_capacity_that_nothing_can_pass_is_not_measured(capacity, limits, moot):
    declared = Declaration(kind="transport", limits={"capacity": {"keeps": "first", **capacity}, **limits})
    assert [world for world in (1, 2, 4) if why_moot("capacity", "transport", declared.limits, world)] == moot


@pytest.mark.parametrize(
    ("base", "limits", "cause"),
    [
        (Transport, Dropping.limits, "add dropped(self, handle)"),
        (Combine, Dropping.limits, "only for the kind transport"),
        (Combine, {"unequal_tokens": False}, "only for the kind transport or layer"),
        (Dropping, {"dropless": False}, 'declare a "capacity"'),
        (Dropping, {**Dropping.limits, "dropless": True}, 'leave "dropless" out'),
        (Dropping, {"capacity": 128}, "limits.capacity is 128"),
        (Dropping, {"capacity": {"per": "rank", "keeps": "first"}}, 'give a "factor"'),
        (Dropping, {"capacity": {"per": "rank", "rows": 4}}, "limits.capacity.keeps is missing"),
        (Dropping, {"capacity": {"per": "rank", "keeps": "any", "rows": 4}}, "a capacity for each sender"),
        (Dropping, {"capacity": {"per": "rank", "keeps": "first", "row": 4}}, "no part of a capacity"),
        (Dropping, {"capacity": {"per": "rank", "keeps": "first", "factor": float("nan")}}, "capacity.factor is nan"),
    ],
)
def test_a_wrong_declaration_says_what_to_change(base, limits, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        declaration_of(type("Mine", (base,), {"limits": limits}), {})


def test_attributes_of_the_same_names_declare_nothing():
    own = type("Mine", (Transport,), {"capacity": 128, "layout": "rows", "dropped": 0})
    assert declaration_of(own, {}) == declaration_of(Transport, {})
