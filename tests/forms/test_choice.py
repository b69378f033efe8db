"""Which forms a run measures a subject in, and what it says of them."""

import json
import subprocess
import sys

import pytest

from epgate.harness.errors import UsageError
from epgate.harness.inputs.expert_form import recorded
from epgate.harness.inputs.models import PRESETS
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.run.forms import in_each_form, not_the_models, unmeasurable
from epgate.harness.run.planner import Planner
from epgate.harness.run.request import Request
from epgate.subjects.declaration import Declaration
from epgate.subjects.faults.forms_sound import AnyForm
from epgate.subjects.protocols import Geometry

PLAIN = Geometry(32, 4, 2, 32, 4)
OPENAI = "swiglu-oai (limit 7, alpha 1.702"
BOTH = {"activations": ("swiglu", "swiglu-oai")}


def chosen(declares, model=None, **asked):
    declared = Declaration(**{"kind": "experts", **declares})
    return declared, in_each_form(PLAIN, declared, PRESETS.get(model), Request(**asked))


@pytest.mark.parametrize(
    ("declares", "model", "asked", "forms"),
    [
        ({}, None, [], ["swiglu"]),
        (BOTH, None, [], ["swiglu", f"{OPENAI})"]),
        (BOTH, None, ["swiglu-oai"], [f"{OPENAI})"]),
        ({"features": ("bias", "weight-on-input")}, None, [], ["swiglu (biases)", "swiglu (weight on the input)"]),
        ({}, "gpt-oss-20b", [], ["swiglu"]),
        (BOTH, "gpt-oss-20b", [], [f"{OPENAI})"]),
        ({**BOTH, "features": ("bias",)}, "gpt-oss-20b", [], [f"{OPENAI}, biases)"]),
        ({**BOTH, "features": ("bias",)}, "gpt-oss-20b", ["swiglu"], ["swiglu"]),
        ({**BOTH, "features": ("bias",)}, "qwen3-30b", [], ["swiglu"]),
        ({"activations": ("geglu",)}, "qwen3-30b", [], ["geglu"]),
        ({}, "llama-4-scout", [], ["swiglu"]),
        ({"features": ("weight-on-input",)}, "llama-4-scout", [], ["swiglu (weight on the input)"]),
        ({"kind": "transport"}, "gpt-oss-20b", ["geglu"], ["swiglu"]),
    ],
)
def test_forms(declares, model, asked, forms):
    assert [str(recorded(one)) for one in chosen(declares, model, activations=asked)[1]] == forms


def test_only_declared_formats_are_measured():
    declared, [quantised] = chosen({"formats": ("bf16", "fp8-block")}, "deepseek-v3")
    assert quantised.format == "fp8-block" and unmeasurable(quantised, declared) is None
    declared, [plain, undeclared] = chosen({}, "deepseek-v3", formats=["bf16", "int4"])
    assert unmeasurable(plain, declared) is None
    assert "not among the declared formats" in unmeasurable(undeclared, declared)
    assert not_the_models(plain, declared, PRESETS["deepseek-v3"]).endswith("not the model's fp8-block")
    assert not_the_models(plain, declared, PRESETS["qwen3-30b"]) is None


def test_bad_names_are_refused():
    with pytest.raises(UsageError, match="Did you mean 'geglu'"):
        Planner(Request(activations=["geglue"]))
    with pytest.raises(UsageError, match="'silu' is not among swiglu"):
        declaration_of(type("Mine", (AnyForm,), {"activations": ("silu",)}), {})
    with pytest.raises(UsageError, match="b_gate_up"):
        declaration_of(type("Mine", (AnyForm,), {"forward": lambda self, x, ids, weights, first, second: x}), {})


@pytest.mark.slow
def test_plan_gives_the_models_own_form(tmp_path):
    words = ["plan", "--json", "--model", "gpt-oss-20b", "--subject", "grouped-mm", "--gate", "activation"]
    plan = json.loads(subprocess.check_output([sys.executable, "-m", "epgate", *words], cwd=tmp_path))
    form, [job] = plan["model_form"], plan["jobs"]
    assert form["activation"].items() >= {"name": "swiglu-oai", "limit": 7.0, "alpha": 1.702}.items()
    assert (form["bias"], form["format"], form["router"]["scoring"]) == (True, "mxfp4", "topk-softmax")
    assert job["form"]["activation"]["name"] == "swiglu"
    assert any("not the model's swiglu-oai" in note for note in job["modes"][0]["notes"])
