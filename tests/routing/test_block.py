"""Blocks in every family's form, and modules that stand in for transformers' block."""

import json

import pytest
import torch

from epgate.gates.router.recipes import FAMILIES
from epgate.subjects.drop_in.block import as_block
from epgate.subjects.faults.blocks import PlainBlock
from epgate.subjects.protocols import Geometry, RouterForm
from tests.routing import modules
from tests.routing.in_process import failures, followed
from tests.routing.modules import Module, NarrowBias

GEOMETRY = Geometry(32, 8, 2, 16, 6, router=RouterForm("sigmoid", bias=True, scale=2.0))


@pytest.mark.slow
def test_a_plain_block_passes_in_every_familys_form():
    forms = followed(PlainBlock)
    assert list(forms) == list(FAMILIES)
    for family, geometry in forms.items():
        assert not failures(PlainBlock, geometry, "choice", "gradients"), family


def test_a_module_needs_no_wrapper():
    assert not failures(as_block(Module, {}), GEOMETRY, "choice", "gradients")


def test_a_module_keeps_the_dtype_of_its_own_correction_bias():
    assert "biases close together" in failures(as_block(NarrowBias, {}), GEOMETRY, "choice")["choice", "balanced"]


def test_a_module_that_lacks_a_part_of_the_model_is_refused():
    with pytest.raises(ValueError, match=r"has no shared_experts\.gate_proj\.weight"):
        as_block(Module, {})(Geometry(32, 8, 2, 16, 6, shared_intermediate=16), torch.device("cpu"))


@pytest.mark.slow
def test_the_command_builds_a_module_for_its_model(tmp_path, monkeypatch):
    from typer.testing import CliRunner

    from epgate.harness.cli import app

    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = {"model_type": "glm4_moe", "n_shared_experts": 0, "routed_scaling_factor": 3.0, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = ["run", "--subject", f"{modules.__file__}:Module", "--gate", "choice"]
    done = CliRunner().invoke(app, [*words, "--model", "config.json"])
    assert done.exit_code == 0, done.output
    assert "--model" in str(CliRunner().invoke(app, words).exception)
