"""A policy and the guard admit a subject that promises less only where they say so."""

import json

import pytest

import epgate
from epgate.subjects.declaration import Declaration
from tests.receipts.test_guard import HERE, guard  # noqa: F401 (a fixture)

CAPACITY = {"per": "sender-expert", "keeps": "first", "factor": 1.25}
DROPS = 'accept_limits = ["batch_invariant", "dropless", "world_invariant"]'


def measure(project, **limits):
    declared = Declaration(kind="transport", reduction="canonical_v1", limits=limits)
    project.measure(subject=declared.model_dump(mode="json", exclude_defaults=True), environment=HERE)


@pytest.mark.parametrize(
    ("limits", "line"),
    [
        ({"fp32_routing_weights": False}, 'accept_limits = ["fp32_routing_weights"]'),
        ({"unequal_tokens": False}, 'accept_limits = ["unequal_tokens"]'),
        ({"capacity": CAPACITY}, DROPS),
    ],
)
def test_it_is_denied_until_the_policy_has_the_line_that_verify_prints(project, limits, line):
    measure(project, **limits)
    said = project.verify('world = 8\nreduction = "canonical_v1"')
    assert (said.code, line in " ".join(said.text.split())) == (3, True)
    assert project.verify(f"world = 8\n{line}").code == 0


def test_no_narrowing_of_the_policy_lets_dropped_routes_through(project, guard):  # noqa: F811
    measure(project, capacity=CAPACITY)
    others = json.dumps(["batch_invariant", "world_invariant"])
    for narrowing in ('gates = "arithmetic"', 'routing = "balanced"', 'direction = "forward"', ""):
        rule = f"world = 8\naccept_limits = {others}\n{narrowing}"
        assert project.verify(rule).code == 3
        with pytest.raises(epgate.NotAdmitted, match="dropless"):
            guard(rule=rule)
    guard(rule=f"world = 8\n{DROPS}")


def test_a_policy_can_accept_one_capacity(project):
    measure(project, capacity=CAPACITY)
    pin = f'world = 8\n{DROPS}\ncapacity = {{ per = "sender-expert", keeps = "first", %s }}'
    codes = [project.verify(pin % size).code for size in ("factor = 1.25", "factor = 2", "rows = 9", "facter = 1")]
    assert codes == [0, 3, 3, 2]


def test_the_guard_must_be_told_that_tokens_are_equal(project, guard):  # noqa: F811
    measure(project, unequal_tokens=False)
    for rule in ('world = 8\naccept_limits = "unequal_tokens"', 'world = 8\nrouting = ["balanced", "dropped-slots"]'):
        with pytest.raises(epgate.NotAdmitted, match="unequal_tokens=True"):
            guard(rule=rule)
        guard(rule=rule, unequal_tokens=False)
