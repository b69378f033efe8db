"""A receipt says which recipe ran, and is evidence for no other."""

import json

import pytest

import epgate
from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.inputs.recipe import recipe_of
from epgate.subjects.protocols import Geometry, RouterForm

SUBJECT = """
class Sigmoid:
    kind = "router"

    def __init__(self, geometry, device):
        self.top_k, self.scale = geometry.top_k, geometry.router.scale
        if geometry.router.scoring != "sigmoid" or geometry.router.groups > 1:
            raise NotImplementedError("only a sigmoid without groups")

    def route(self, logits, bias):
        scores = logits.sigmoid()
        ids = (scores + bias).topk(self.top_k).indices
        chosen = scores.gather(1, ids)
        return ids, chosen / chosen.sum(dim=1, keepdim=True) * self.scale
"""
SIZES = {"hidden": 128, "experts": 64, "top_k": 8, "intermediate": 32}
CONFIG = {
    "model_type": "glm4_moe",
    "hidden_size": 128,
    "n_routed_experts": 64,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 32,
}
POLICY = """
trust = ["key.pub"]
[[require]]
subject = "mine.py:Sigmoid"
device = "cpu"
gates = ["choice"]
"""


def test_a_router_is_not_held_to_what_only_a_block_does():
    whole = recipe_of(Geometry(8, 4, 2, 8, 1, router=RouterForm(expert_scale=True), shared_intermediate=8))
    assert whole.part_for("router") == recipe_of(SIZES) != whole.part_for("block")


@pytest.mark.slow
def test_evidence_for_one_recipe_admits_no_other(tmp_path, monkeypatch):
    from typer.testing import CliRunner

    from epgate.harness.cli import app

    def command(*words):
        return CliRunner().invoke(app, words)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(SUBJECT)
    command("keygen", "key")
    done = command("run", "--subject", "mine.py:Sigmoid", "--gate", "choice", "--key", "key", "--out", "receipts")
    assert done.exit_code == 3, done.output
    receipts = read_receipts([tmp_path / "receipts"], None).receipts
    verdicts = {(str(r.setting.recipe), result.verdict) for r in receipts for result in r.results}
    assert {recipe for recipe, verdict in verdicts if verdict != "not_measured"} == {
        "sigmoid + bias + renormalised",
        "sigmoid + bias + renormalised + scale 2.5",
    }
    assert "only a sigmoid without groups" in done.output

    for scale, code in ((1.0, 0), (2.0, 3)):
        (tmp_path / "model.json").write_text(json.dumps({**CONFIG, "routed_scaling_factor": scale}))
        (tmp_path / "policy.toml").write_text(POLICY + 'model = "model.json"')
        done = command("verify", "receipts", "--policy", "policy.toml")
        assert done.exit_code == code, done.output

    (tmp_path / "policy.toml").write_text(POLICY)
    asked = {"policy": "policy.toml", "receipts": "receipts", "device": "cpu", "tokens": 24, "backward": False}
    router = {"scoring": "sigmoid", "bias": True}
    epgate.require_admitted("mine.py:Sigmoid", geometry={**SIZES, "router": router}, **asked)
    for other in (SIZES, {**SIZES, "router": {**router, "renormalise": False}}):
        with pytest.raises(epgate.NotAdmitted):
            epgate.require_admitted("mine.py:Sigmoid", geometry=other, **asked)
