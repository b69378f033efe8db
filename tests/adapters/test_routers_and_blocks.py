"""docs/results.md's routers and blocks against the real libraries. `.ci/adapters` installs those, and turns this on."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from epgate.gates.core.catalogue import GATES
from epgate.harness.inputs.models import read_model
from epgate.harness.provenance.spec import load, parse
from epgate.subjects.drop_in.block import as_block
from epgate.subjects.protocols import Geometry, RouterForm
from tests.routing.in_process import failures, followed

pytestmark = pytest.mark.skipif("EPGATE_THIRD_PARTY" not in os.environ, reason="run by .ci/adapters")

ROOT = Path(__file__).parents[2]
SECTION = (ROOT / "docs/results.md").read_text().partition("### Real routers and blocks")[2].partition("\n#")[0]
ROWS = [
    (subject, family, failing)
    for subjects, family, failing in re.findall(r"^\| (`.*?`) \| ([\w.-]+) \|(.*)\|$", SECTION, re.MULTILINE)
    for subject in re.findall(r"`(.*?)`", subjects)
]


def test_the_table_is_read():
    assert len({subject for subject, _, _ in ROWS}) == 17


@pytest.mark.parametrize(("name", "family", "failing"), ROWS, ids=[f"{row[0]}-{row[1]}" for row in ROWS])
def test_gates(name, family, failing):
    torch.set_num_threads(1)
    subject = load(parse(name))
    # The two longest gates take most of the time, and families differ little in what those ask.
    gates = {gate.name for gate in GATES} - (set() if family == "deepseek-v3" else {"boundaries", "sequence"})
    geometry = followed(subject)[family]
    if subject.kind == "block":  # its oracle takes time for each expert
        geometry = replace(geometry, experts=32, hidden=64, max_tokens=12)
    found = failures(subject, geometry, *gates)
    assert {gate for gate, _ in found} == set(re.findall(r"`(.*?)`", failing)), found


def test_the_smallest_inputs_of_megatrons_faults():
    subject, cpu = load(parse("megatron-router")), torch.device("cpu")
    llama = subject(Geometry(8, 2, 1, 8, 1, router=RouterForm("topk-sigmoid", renormalise=False)), cpu)
    assert len({llama.route(torch.tensor([pair]), None)[0].item() for pair in ([17.0, 18.0], [18.0, 17.0])}) == 1
    grouped = RouterForm("sigmoid", groups=2, top_groups=1, group_score="top2")
    with pytest.raises(RuntimeError, match="0 elements"):
        subject(Geometry(8, 4, 2, 8, 1, router=grouped), cpu).route(torch.zeros(0, 4), None)


def test_a_module_is_built_from_the_librarys_own_config_class(tmp_path):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as library

    sizes = {"hidden_size": 64, "n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v4", "swiglu_limit": 3.0, **sizes}))
    model = read_model(str(tmp_path))
    subject = as_block(library.DeepseekV4SparseMoeBlock, model.config)
    assert isinstance(subject(model.geometry(8), torch.device("cpu")).module.experts.config, library.DeepseekV4Config)
    assert not failures(subject, model.geometry(8), "choice", "forward")
