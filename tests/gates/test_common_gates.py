"""The table of kind against common gate. A kind meets each of them, unless a reason is given here."""

import importlib
import pkgutil
from typing import get_args

import pytest

import epgate.gates.common
from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import GATES
from epgate.subjects.declaration import Declaration, Kind
from epgate.subjects.protocols import Geometry

KINDS = get_args(Kind)
COMMON = [module.name.replace("_", "-") for module in pkgutil.iter_modules(epgate.gates.common.__path__)]

NO_GROUP = "it runs in one process, and takes no group"
NO_BUFFER = "it runs in one process, so it has no buffer that must go before the process group"
NOT_ASKED = {
    "transport": {
        "graph-replay": "dispatch returns as many rows as arrive, and the gate's experts run between its two calls",
    },
    "combine": {"lifetime": NO_BUFFER, "subgroups": NO_GROUP},
    "experts": {"lifetime": NO_BUFFER, "subgroups": NO_GROUP},
    "layer": {"lifetime": "its protocol shows no buffer; the transport inside it is measured as a transport"},
    "wgrad": {
        "graph-replay": "its rows are as many as the routes, so another routing has other shapes",
        "invariance": "its result is a sum over the batch; `rerun` asks that other experts' rows change nothing",
        "lifetime": NO_BUFFER,
        "microbatches": "it has no backward pass of its own; `accumulation` adds several microbatches",
        "subgroups": NO_GROUP,
    },
    "router": {
        "large-offsets": "its largest tensor is [T,E], which passes 2^31 elements only at millions of tokens",
        "lifetime": NO_BUFFER,
        "subgroups": NO_GROUP,
    },
    "block": {
        "large-offsets": "not built: its experts can be measured there as kind `experts`",
        "lifetime": NO_BUFFER,
        "subgroups": NO_GROUP,
    },
    "redundant": {
        "graph-replay": "dispatch returns as many rows as the plan gives this rank",
        "large-offsets": "not built: the gate has no cases for loaded weights, so such offsets are not measured",
    },
}


def asked_of(kind):
    return [gate for gate in GATES if kind in gate.kinds and gate.module.startswith("common.")]


@pytest.mark.parametrize("kind", KINDS)
def test_each_cell_holds_one_gate_or_one_reason(kind):
    assert sorted([*(gate.name for gate in asked_of(kind)), *NOT_ASKED[kind]]) == sorted(COMMON)


@pytest.mark.parametrize("kind", KINDS)
def test_each_filled_cell_has_cases_under_each_of_its_routings(kind):
    geometry, declared = Geometry(128, 64, 8, 32, 24), Declaration(kind=kind)
    for gate in asked_of(kind):
        for routing in gate.routings or ["balanced"]:
            world = 4 if any(gate.name == "subgroups" for gate in asked_of(kind)) else 1
            builder = CaseBuilder(geometry, world, "cpu", declared, routing)
            assert list(importlib.import_module(f"epgate.gates.{gate.module}").cases(builder)), (gate.name, routing)
