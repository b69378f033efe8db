import json
from pathlib import Path

import pytest

import epgate


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def test_its_receipts_key_and_policy_admit(command, project, monkeypatch):
    assert "ADMITTED" in command(0, "verify receipts --policy policy.toml")
    assert json.loads(command(0, "verify receipts --policy policy.toml --json"))["admitted"] is True
    assert "transport.py" in command(0, "verify receipts --policy policy.toml --markdown")
    monkeypatch.chdir(project.parent)
    command(0, "verify project/receipts --policy project/policy.toml --root project")


@pytest.mark.parametrize(
    "file, old, new, code",
    [
        ("transport.py", "total + term", "term + total", 3),
        ("policy.toml", "world = [2]", "world = [2, 4]", 3),
        ("policy.toml", "tokens = 24", "tokens = 4096", 3),
        ("policy.toml", "nodes = 1", 'torch = "1.0.0"', 3),
        ("policy.toml", "nodes = 1", 'gpu = "NVIDIA H200"', 3),
        ("policy.toml", "nodes = 1", "nods = 1", 2),
    ],
)
def test_they_admit_nothing_else(command, file, old, new, code):
    edit(file, old, new)
    command(code, "verify receipts --policy policy.toml")


def test_another_key_is_not_trusted(command):
    command(0, "keygen keys/ci")
    edit("policy.toml", "key.pub", "keys/ci.pub")
    command(1, "verify receipts --policy policy.toml")


def test_inspect_and_diff_read_them(command):
    assert "Rounding only" in command(0, "inspect failed receipts --trust key.pub --html page.html")
    assert "MyTransport" in Path("page.html").read_text()
    assert "delivery" in command(0, "inspect receipts --policy policy.toml --markdown")
    totals = json.loads(command(0, "inspect failed receipts --json"))["totals"]
    assert (totals["passed"], totals["failed"]) == (4, 1)
    command(0, "diff receipts receipts --check --trust key.pub")
    command(1, "diff receipts failed --check")
    assert json.loads(command(0, "diff receipts failed --json"))


def test_the_guard_takes_its_arguments_and_refuses_what_was_not_measured():
    mode = {"policy": "policy.toml", "receipts": "receipts", "device": "cpu", "options": {}, "tokens": 24}
    mode |= {"topology": "cpu-processes", "backward": False, "inactive_slots": False, "group": None}
    with pytest.raises(epgate.NotAdmitted):
        epgate.require_admitted("transport.py:MyTransport", model="tiny.json", world=4, **mode)
    with pytest.raises(epgate.NotAdmitted):
        geometry = {"hidden": 32, "experts": 8, "top_k": 2, "intermediate": 8}
        epgate.require_admitted("transport.py:MyTransport", geometry=geometry, world=2, **mode)
