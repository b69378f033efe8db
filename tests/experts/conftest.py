import importlib
from contextlib import suppress

import pytest
import torch

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.catalogue import modes
from epgate.gates.core.context import Abandoned, RankContext
from epgate.harness.ranks.conformance import declaration_of
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(hidden=48, experts=12, top_k=4, intermediate=24, max_tokens=20)


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def trial_of():
    """One case in this process."""

    def make(subject, case=None, seed=0):
        case, declared = case or Case("", GEOMETRY, RoutingSample("balanced")), declaration_of(subject, {})
        return RankContext(case, seed, 0, 1, torch.device("cpu"), None, declared, subject, {}, lambda: None)

    return make


@pytest.fixture
def first_finding(trial_of):
    """What the named gates, or all that need no ranks, say of a subject; None if they pass it."""

    def run(subject, *gates):
        declared, compared = declaration_of(subject, {}), 0
        for mode in modes(declared.kind, declared.limits.model_dump(), declared.features, "cpu"):
            if mode.barred_by or (mode.gate.name not in gates if gates else mode.on_ranks):
                continue
            gate = importlib.import_module(f"epgate.gates.{mode.gate.module}")
            for seed, case in enumerate(gate.cases(CaseBuilder(GEOMETRY, 1, "cpu", declared, mode.routing))):
                if declared.limits.excludes(case.geometry, None, "cpu"):
                    continue
                trial = trial_of(subject, case, seed)
                with suppress(Abandoned):
                    gate.run(trial)
                if trial.check.findings:
                    return trial.check.findings[0].message
                compared += trial.check.elements
        assert compared
        return None

    return run
