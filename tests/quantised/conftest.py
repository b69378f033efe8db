import importlib
from contextlib import suppress

import pytest

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import gate_of
from epgate.gates.core.context import Abandoned
from epgate.harness.ranks.conformance import declaration_of


@pytest.fixture
def checks(context_of):
    """Runs a gate's cases in this process, or those whose label holds `only`. Gives each one's checker, by label."""

    def run(subject, geometry, gate, only=""):
        declared, found = declaration_of(subject, {}), {}
        module = importlib.import_module(f"epgate.gates.{gate_of(gate, declared.kind).module}")
        for seed, case in enumerate(module.cases(CaseBuilder(geometry, 1, "cpu", declared, "balanced"))):
            if only in case.label:
                context = context_of(subject, case, seed)
                with suppress(Abandoned):
                    module.run(context)
                found[case.label] = context.check
        assert found and all(check.elements for check in found.values())
        return found

    return run


@pytest.fixture
def failing(checks):
    """The first mismatch of each case that has one."""
    return lambda *asked: {label: one.findings[0].message for label, one in checks(*asked).items() if one.findings}
