"""A production layer is measured at its own sizes, by every gate whose question depends on them."""

import importlib

import pytest

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import gate_of
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

DEEPSEEK = Geometry(hidden=7168, experts=256, top_k=8, intermediate=2048, max_tokens=24)


@pytest.mark.parametrize("name", ["slots", "gradients"])
def test_a_production_layer_is_not_scaled_down(name):
    builder = CaseBuilder(DEEPSEEK, 8, "cuda", Declaration(kind="redundant"), "skewed")
    cases = importlib.import_module(f"epgate.gates.{gate_of(name, 'redundant').module}").cases(builder)
    assert DEEPSEEK in [case.geometry for case in cases]
