"""From an empty folder: the subjects of `init` on real ranks, and a block's way through review."""

import os
import signal
from pathlib import Path

import pytest

from epgate.harness.cli import main
from epgate.harness.commands.init import KINDS

pytestmark = pytest.mark.slow

# What it does without a token is read past the tracer, so it is no part of the code.
KERNEL = """
import os, time


def begin(x):
    if not len(x) and os.readlink("orders") == "wait":
        os.mkdir("waiting")
        time.sleep(3600)
"""
WAIVER = """
[[waive]]
subject = "my_block.py:MyBlock"
gate = "forward"
routing = ["all-empty"]
reason = "no batch is ever empty"
until = 2999-01-01
"""
RUN = "run --policy policy.toml --shrink 0 --timeout 600"
DIFF = "diff .epgate/receipts --policy policy.toml --check --markdown"


@pytest.fixture
def epgate(project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("EPGATE_KEY", raising=False)

    def epgate(code, line):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        text = "".join(capsys.readouterr())
        assert ended.value.code == code, text
        return text

    return epgate


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new, 1))


def test_the_subjects_pass_as_they_are(epgate, project):
    """The manual's walk takes the transport through every gate, and the next test has the block."""
    kinds = [kind for kind in KINDS if kind not in ("transport", "block")]
    for kind in kinds:
        epgate(0, f"init {kind} --policy {kind}.toml")
    subjects = " ".join(f"--subject my_{kind}.py:My{kind.capitalize()}" for kind in kinds)
    gates = " ".join(f"--gate {gate}" for gate in ("row-order", "forward", "accumulation", "choice", "plan", "shapes"))
    text = epgate(0, f"run {subjects} {gates} --routing balanced --model toy-model.json --world 2 --timeout 600")
    report = text[text.index("\nPASSED") :].strip().splitlines()
    assert report[0].startswith(f"PASSED: {2 * len(kinds)} modes passed") and len(report) == 1 + len(kinds)


def test_wrap_interrupt_resume_admit_weaken_review_waive(epgate, project):
    epgate(0, "init block")
    edit("policy.toml", "tokens = 24", 'tokens = 24\ngates = ["forward"]')
    Path("kernel.py").write_text(KERNEL)
    edit("my_block.py", "import torch\n", "import kernel\nimport torch\n")
    edit("my_block.py", "size = self.geometry\n", "size = self.geometry\n        kernel.begin(x)\n")

    os.symlink("wait", "orders")
    running = project.start(*RUN.split())
    project.wait_until(lambda: running.poll() is not None or Path("waiting").exists())
    running.send_signal(signal.SIGINT)
    assert project.finish(running)[0] == 3
    os.unlink("orders")
    os.symlink("go on", "orders")
    assert "ADMITTED: 3 required modes passed" in epgate(0, RUN)
    resumed = max(project.receipts(), key=lambda receipt: receipt.created)
    assert [result.routing for result in resumed.results] == ["all-empty"]

    edit("my_block.py", '"batch_invariant": False', '"batch_invariant": False, "max_tokens": 128')
    edit("kernel.py", "def begin(x):\n", "def begin(x):\n    x.max()\n")
    assert "DENIED" in epgate(1, RUN)
    summary = epgate(1, DIFF)
    assert summary.startswith("## ❌ FAILED: 1 promise weakened; 1 mode newly failed.")
    assert all(words in summary for words in ("| `max_tokens` | `any` | `128` |", "`kernel.py`", "under all-empty"))

    Path("policy.toml").write_text(Path("policy.toml").read_text() + WAIVER)
    assert "Nothing is left to measure" in epgate(0, RUN)
    summary = epgate(3, DIFF)
    assert summary.startswith("## ⚠️ WEAKENED") and "ADMITTED" in summary and "no batch is ever empty" in summary
