import importlib

import pytest

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import GATES
from epgate.gates.redundant.inputs import MOST_WEIGHTS
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

DEEPSEEK = Geometry(hidden=7168, experts=256, top_k=8, intermediate=2048, max_tokens=24)


@pytest.mark.parametrize("gate", [gate for gate in GATES if "redundant" in gate.kinds], ids=lambda gate: gate.name)
def test_a_production_layer_is_scaled_down_with_a_note(gate):
    setting = CaseBuilder(DEEPSEEK, 8, "cpu", Declaration(kind="redundant"), "skewed")
    cases = list(importlib.import_module(f"epgate.gates.{gate.module}").cases(setting))
    assert cases
    for case in cases:
        size = case.geometry
        assert size.intermediate == 8 or 3 * size.experts * size.hidden * size.intermediate <= MOST_WEIGHTS
        if gate.name != "boundaries":
            assert f"intermediate scaled down from 2048 to {size.intermediate}" in case.params["notes"]
