"""From measurement to admission and back, through the real command and real ranks."""

import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import epgate

SUBJECT = """
import os

from epgate.subjects.transports.all_to_all import AllToAll


class Mine(AllToAll):
    def combine(self, rows, handle):
        if any("PRIVATE KEY" in value for value in os.environ.values()):
            raise RuntimeError("a rank was handed the key")
        return super().combine(rows, handle)
"""
POLICY = """
trust = ["keys/ci.pub"]

[[require]]
subject = "my transport.py:Mine"
world = {worlds}
device = "cpu"
gates = ["delivery"]
routing = ["balanced", "hot-expert"]
"""
# As on a reviewer's laptop.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from epgate.harness.cli import main; main()"


@pytest.mark.slow
def test_measure_admit_widen_measure_admit_edit_deny(tmp_path, repository, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(repository), prepend=os.pathsep)

    def command(*words):
        program = ["-m", "epgate"] if words[0] == "run" else ["-c", WITHOUT_TORCH]
        done = subprocess.run([sys.executable, *program, *words], capture_output=True, text=True, timeout=300)
        return done.returncode, done.stdout + done.stderr

    def verify(worlds):
        (tmp_path / "policy.toml").write_text(POLICY.format(worlds=worlds))
        return command("verify", "receipts", "--policy", "policy.toml")

    def start_trainer(world):
        sizes = {"hidden": 128, "experts": 64, "top_k": 8, "intermediate": 32, "max_tokens": 24}
        mode = {"device": "cpu", "world": world, "geometry": sizes}
        mode |= dict.fromkeys(("backward", "inactive_slots", "unequal_tokens"), False)
        epgate.require_admitted("my transport.py:Mine", policy="policy.toml", receipts="receipts", **mode)

    subject = tmp_path / "my transport.py"
    subject.write_text(SUBJECT)
    assert command("keygen", "keys/ci")[0] == 0
    monkeypatch.setenv("EPGATE_KEY", (tmp_path / "keys/ci").read_text())
    words = ["--world", "2", "--gate", "delivery", "--out", "receipts", "--junit", "junit.xml"]
    code, text = command("run", "--subject", f"{subject}:Mine", *words)
    assert code == 0, text
    assert ElementTree.parse("junit.xml").getroot().attrib.items() >= {"failures": "0", "errors": "0"}.items()
    assert verify([2])[0] == 0
    start_trainer(2)

    code, text = verify([2, 4])
    assert code == 3, text
    with pytest.raises(epgate.NotAdmitted, match="--world 4"):
        start_trainer(4)
    (printed,) = [line for line in text.splitlines() if "epgate run" in line]
    assert "--policy policy.toml" in printed
    code, text = command(*shlex.split(printed)[1:])
    assert code == 0, text
    assert verify([2, 4])[0] == 0
    start_trainer(4)
    assert (command("inspect", "receipts")[0], command("diff", "receipts", "receipts")[0]) == (0, 0)

    subject.write_text(SUBJECT.replace("handed", "passed"))
    code, text = verify([2, 4])
    assert (code, "stale: my transport.py has changed" in text) == (3, True)
    with pytest.raises(epgate.NotAdmitted, match="stale"):
        start_trainer(2)
