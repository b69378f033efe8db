"""Impossible requests and broken subjects get a message that names the cause."""

import re
import subprocess
import sys

import pytest

from epgate.harness.cli import main
from epgate.harness.errors import UsageError
from epgate.harness.ranks import cluster
from epgate.harness.ranks.conformance import declaration_of


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--model mixtral --world 16", "8 experts cannot be shared evenly among 16 ranks"),
        ("--world 65", "not from 1 to 64"),
        ("--junit .", "is a folder"),
        ("--root .", "give --policy"),
        ("plan --root .", "give --policy"),
        ("--world 0", "not from 1 to 64"),
        ("--timeout nan", "not a positive number"),
        ("--tokens 8 --tokens 0", "--tokens 0 is below 1"),
        ("--share 0", "--share 0 is below 1"),
        ("--compile-timeout 0", "not a positive number"),
        ("--device tpu", "neither cpu nor cuda"),
        ("--gate delivry", "Did you mean 'delivery'"),
        ("--routing skewd", "Did you mean 'skewed'"),
        ("--subject all-to-al", "Did you mean 'all-to-all'"),
        ("--subject missing.py:Mine", "does not exist"),
        ("--routing trace.jsonl", "trace.jsonl"),
        ("--subject all-to-all --option size", "NAME=VALUE"),
    ],
)
def test_refused_before_any_process_starts(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "_start_host", lambda *_: pytest.fail("a process was started"))
    (tmp_path / "trace.jsonl").write_text('{"layer": 0, "topk_ids": [500, 1]}\n')
    with pytest.raises(SystemExit) as leaving:
        main(words.split())
    assert leaving.value.code == 2 and cause in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("words", ["run", "plan", "list", "identify all-to-all", "selftest --only LosesBuffer"])
def test_a_host_that_dies_is_not_measured(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cluster, "_start_host", lambda *_: subprocess.Popen([sys.executable, "-c", ""]))
    with pytest.raises(SystemExit) as leaving:
        main(words.split())
    assert leaving.value.code == 3 and "the host of rank 0 has gone" in "".join(capsys.readouterr())


def test_more_memory_than_there_is(project):
    code, text = project("--subject", "all-to-all", "--world", 64, "--model", "deepseek-v3", "--tokens", 10**6)
    assert code == 2 and "GiB of memory" in text and not project.receipts()


class Fine:
    kind = "combine"

    def __init__(self, geometry, device): ...

    def combine(self, rows, slot_to_row, weights): ...


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"kind": "combiner"}, "'combiner'"),
        ({"reduction": "canonical"}, "canonical_v1"),
        ({"limits": {"backwards": False}}, "limits.backwards is no limit"),
        ({"features": ("inflight",)}, "in-flight"),
        ({"features": ("in-flight",)}, "tested only for the kind transport"),
        ({"combine": None}, "add combine(self, rows, slot_to_row, weights)"),
        ({"combine": lambda self, rows: None}, "must take (self, rows, slot_to_row, weights)"),
        ({"kind": "transport"}, "must take (group, geometry, device)"),
    ],
)
def test_a_broken_protocol_says_what_to_change(change, cause):
    assert declaration_of(Fine, {}).kind == "combine"
    with pytest.raises(UsageError, match=re.escape(cause)):
        declaration_of(type("Mine", (Fine,), change), {})


def test_a_subject_that_fails_to_import(project):
    (project.folder / "mine.py").write_text("import no_such_kernels\n")
    code, text = project("--subject", "mine.py:Mine")
    assert code == 2 and "no_such_kernels" in text and "mine.py:1" in text
