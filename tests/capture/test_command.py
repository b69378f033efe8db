"""`run --capture` from the file to the receipt, the saved case and the policy."""

import hashlib
import re
import shlex

import pytest
import torch
from typer.testing import CliRunner

from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.cli import app
from epgate.harness.run.saved_case import read_case

SUBJECTS = """
from epgate.subjects.faults.experts_sound import LoopOnRanks

class Saturates(LoopOnRanks):
    def gather(self, x, token):
        return super().gather(x, token).clamp(-448, 448)
"""
POLICY = """
trust = [".epgate/local.key.pub"]
[[require]]
subject = "mine.py:Saturates"
world = 2
gates = ["forward"]
"""


@pytest.fixture
def epgate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EPGATE_KEY", raising=False)

    def run(status, command):
        done = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.output

    return run


@pytest.mark.slow
def test_a_pass_admits_nothing_and_a_failure_is_shrunk_and_denies(epgate, real_run, tmp_path):
    (tmp_path / "mine.py").write_text(SUBJECTS)
    (tmp_path / "policy.toml").write_text(POLICY)
    (tmp_path / "file.toml").write_text(POLICY + 'routing = "calm.pt"')
    tensors = real_run(tokens=301)
    torch.save(tensors, "calm.pt")
    tensors["x"][222, 40] = 900.0
    torch.save(tensors, "outlier.pt")
    run = "run --subject mine.py:Saturates --world 2 --shrink 120 --capture"

    assert "judged on its 301 tokens" in epgate(0, f"{run} calm.pt")
    (receipt,) = read_receipts([tmp_path / ".epgate/receipts"], None).receipts
    capture, sizes = receipt.setting.capture, receipt.setting.geometry
    assert capture.sha256 == hashlib.sha256((tmp_path / "calm.pt").read_bytes()).hexdigest()
    assert (capture.tokens, capture.weights, sizes.max_tokens, sizes.hidden, sizes.experts) == (
        301,
        "capture",
        151,
        96,
        16,
    )
    assert [(result.gate, result.verdict) for result in receipt.results] == [
        ("forward", "passed"),
        ("gradients", "passed"),
    ]
    for policy in ("policy.toml", "file.toml"):
        epgate(3, f"verify .epgate/receipts --policy {policy}")

    text = epgate(1, f"{run} outlier.pt --gate forward")
    assert re.search(r"Rerun: .*--gate forward --capture outlier.pt", text)
    (case,) = (tmp_path / ".epgate/receipts/cases").iterdir()
    header, saved = read_case(case)
    assert (
        header.world == 1 and torch.equal(saved["x"], tensors["x"][222:223]) and (saved["expert_ids"] >= 0).sum() == 1
    )
    assert torch.equal(saved["w_down"], tensors["w_down"])
    assert "outlier.pt" in epgate(1, "verify .epgate/receipts --policy policy.toml")
    (tmp_path / "outlier.pt").unlink()
    epgate(1, f"replay {case}")
    epgate(0, f"replay {case} --subject epgate.subjects.faults.experts_sound:LoopOnRanks")
