"""`[tool.epgate]`."""

from pathlib import Path

import pytest

from epgate.harness.errors import UsageError
from epgate.harness.inputs.project import make_request
from epgate.harness.run.request import Request

TABLE = '[tool.epgate]\nsubject = "moe/t.py:T"\nworld = [2.0, 4]\n\ntokens = 8.0\noption = { chunk = 4 }\n'


@pytest.fixture
def pyproject(tmp_path, monkeypatch):
    (tmp_path / "moe").mkdir()
    (tmp_path / "moe/t.py").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path / "pyproject.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_the_same_however_it_was_saved(pyproject, encoding):
    pyproject.write_bytes(TABLE.replace("\n", "\r\n").encode(encoding))
    assert make_request() == Request(subjects=["moe/t.py:T"], worlds=[2, 4], tokens=[8], options={"chunk": 4})


def test_the_command_line_wins_one_option_at_a_time(pyproject):
    pyproject.write_text(TABLE)
    assert make_request(worlds=[8]) == Request(subjects=["moe/t.py:T"], worlds=[8], tokens=[8], options={"chunk": 4})
    assert make_request(subjects=["all-to-all"]) == Request(subjects=["all-to-all"], worlds=[2, 4], tokens=[8])


def test_tokens_may_be_a_list(pyproject):
    pyproject.write_text("[tool.epgate]\ntokens = [1, 4096]\ncompile-timeout = 60\nshare = 8")
    assert make_request() == Request(tokens=[1, 4096], compile_timeout=60, share=8)


def test_paths_start_from_the_file_and_names_stay_names(pyproject, tmp_path, monkeypatch):
    for name in ("trace.npy", "config.json", "ci.key"):
        (tmp_path / name).touch()
    pyproject.write_text(
        '[tool.epgate]\nsubjects = ["moe/t.py:T", "moe.t:T", "all-to-all"]\nroutings = ["skewed", "trace.npy"]\n'
        'model = "config.json"\nkey = "ci.key"\nout = "receipts"'
    )
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path / "docs")
    request = make_request()
    assert request.subjects == [*[f"{tmp_path}/moe/t.py:T"] * 2, "all-to-all"]
    assert request.routings == ["skewed", f"{tmp_path}/trace.npy"]
    assert {Path(path).parent for path in (request.model, request.key, request.out)} == {tmp_path}


@pytest.mark.parametrize("text", [b"", b"[broken \xff", b'[project]\ndependencies = ["epgate"]'])
def test_a_file_without_the_table_changes_nothing(pyproject, text):
    pyproject.write_bytes(text)
    assert make_request() == Request()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.epgate]\nwrold = 2", "did you mean 'worlds'"),
        ("[tool.epgate]\nworld = true", "whole number"),
        ("[tool.epgate]\nworld = 2.5", "fractional"),
        ("[tool.epgate]\nworld = 2\nworlds = [4]", "not both"),
        ("[tool.epgate]\ntimeout = nan", "finite"),
        ("[tool.epgate]\noption = { scale = inf }", "finite"),
        ("[tool.epgate]\nworld = ", "not valid TOML"),
        ("[tool]\nepgate = 3", "must be a table"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(pyproject, text, message):
    pyproject.write_text(text)
    with pytest.raises(UsageError, match=rf"pyproject\.toml: .*{message}"):
        make_request()
