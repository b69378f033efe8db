import importlib
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import gate_of
from epgate.gates.core.context import Abandoned, RankContext
from epgate.harness.ranks.conformance import declaration_of
from epgate.subjects.protocols import Activation, Geometry

SMALL = Geometry(hidden=48, experts=12, top_k=4, intermediate=24, max_tokens=20)
FORMS = {
    "clamp": {"activation": Activation("swiglu-clamp", limit=10.0)},
    "clamp after": {"activation": Activation("swiglu-clamp-after", limit=7.0)},
    "gpt-oss": {"activation": Activation("swiglu-oai", limit=7.0, alpha=1.702), "bias": True},
    "situ": {"activation": Activation("situ", beta=4.0, linear_beta=25.0)},
    "situ, up left alone": {"activation": Activation("situ", beta=3.0), "bias": True},
    "geglu": {"activation": Activation("geglu")},
    "relu2": {"activation": Activation("relu2"), "bias": True},
    "llama 4": {"weight_on_input": True},
}


@pytest.fixture(params=FORMS)
def geometry(request):
    """A small layer in each form."""
    return replace(SMALL, **FORMS[request.param])


@pytest.fixture
def findings():
    """The first mismatch of each case of a gate that finds one, by the case's label."""

    def run(subject, gate, geometry=SMALL, routing="balanced", only=lambda case: True):
        declared, found, compared = declaration_of(subject, {}), {}, 0
        module = importlib.import_module(f"epgate.gates.{gate_of(gate, declared.kind).module}")
        for seed, case in enumerate(filter(only, module.cases(CaseBuilder(geometry, 1, "cpu", declared, routing)))):
            context = RankContext(case, seed, 0, 1, torch.device("cpu"), None, declared, subject, {}, lambda: None)
            with suppress(Abandoned):
                module.run(context)
            compared += context.check.elements
            if context.check.findings:
                found[case.label] = context.check.findings[0].message
        assert compared
        return found

    return run
