"""Each family's experts in transformers, against docs/results.md. They run in this process, to import it once."""

import importlib
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import gate_of
from epgate.gates.core.context import Abandoned, RankContext
from epgate.harness.inputs.models import PRESETS
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.run.forms import in_each_form
from epgate.harness.run.request import Request
from epgate.subjects.protocols import Geometry
from epgate.subjects.registry import BUILT_IN

pytestmark = pytest.mark.skipif("EPGATE_THIRD_PARTY" not in os.environ, reason="run by .ci/adapters")

RESULTS = (Path(__file__).parents[2] / "docs/results.md").read_text()
PAGE = RESULTS.partition("### The experts of transformers")[2].partition("\n#")[0]
ROWS = re.findall(r"^\| `(transformers-\S+)` \| `(\S+)` \| (.*) \|$", PAGE, re.MULTILINE)
MODES = [
    *((gate, "balanced") for gate in ("forward", "activation", "arithmetic", "payload", "gradients")),
    ("gradients", "all-empty"),
    ("gradients", "dropped-slots"),
]
CPU = torch.device("cpu")


def load(name, model):
    module, entry = BUILT_IN[name].split(":")
    subject = getattr(importlib.import_module(module), entry)
    declared = declaration_of(subject, {})
    [geometry] = in_each_form(Geometry(48, 8, 3, 24, 20), declared, PRESETS[model], Request())
    return subject, declared, geometry


def test_the_page_lists_every_family():
    assert {name for name, *_ in ROWS} == {
        "transformers-eager",
        *(n for n in BUILT_IN if n.endswith("-experts") and n.startswith("transformers")),
    }


@pytest.mark.parametrize(("name", "model", "documented"), ROWS, ids=[row[0] for row in ROWS])
def test_a_family_computes_its_presets_form(name, model, documented):
    subject, declared, geometry = load(name, model)
    form, failed = PRESETS[model].form, {}
    assert (geometry.activation, geometry.bias, geometry.weight_on_input) == (
        form.activation,
        form.bias,
        form.weight_on_input,
    )
    for gate, routing in MODES[: None if declared.limits.inactive_slots else -1]:
        module = importlib.import_module(f"epgate.gates.{gate_of(gate, 'experts').module}")
        for seed, case in enumerate(module.cases(CaseBuilder(geometry, 1, "cpu", declared, routing))):
            if case.label.startswith("boundaries"):
                continue
            context = RankContext(case, seed, 0, 1, CPU, None, declared, subject, {}, lambda: None)
            with suppress(Abandoned):
                module.run(context)
            assert context.check.elements
            if context.check.findings:
                # Every fault on the page needs a NaN or no active slot. Any other would be news.
                assert "NaN" in case.label or routing == "all-empty", context.check.findings[0].message
                failed.setdefault(f"{gate} ({routing})", f"{case.label}: {context.check.findings[0].message}")
    assert set(failed) == set(documented.split("; ")), failed


def test_a_nan_in_an_idle_expert_of_llama_4_reaches_the_token():
    subject, _, _ = load("transformers-llama-4-experts", "llama-4-scout")
    experts = subject(Geometry(1, 2, 1, 1, 1, weight_on_input=True), CPU)
    x, gate_up, down = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((1, 1), (2, 2, 1), (2, 1, 1)))
    route = torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1)
    assert experts.forward(x, *route, gate_up, down).isfinite().all()
    down[1] = float("inf")
    assert experts.forward(x, *route, gate_up, down).isnan().all()


def test_gpt_oss_refuses_the_id_that_the_other_families_skip():
    subject, _, geometry = load("transformers-gpt-oss-experts", "gpt-oss-20b")
    x, ids = torch.ones(1, geometry.hidden), torch.full((1, 1), geometry.experts)
    with pytest.raises(RuntimeError, match="num_classes"):
        subject(geometry, CPU).module(x, ids, torch.zeros(1, 1))
