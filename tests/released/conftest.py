"""Programs written against release 0.1.0 (commit 0576ea5), and the files that it wrote, in `project`.

These tests use only what that release's manual shows, and pass on it. Add to them, but do not change what they ask.
"""

import os
import shlex
import shutil
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import epgate


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("project"), tmp_path / "project")
    monkeypatch.chdir(folder)
    monkeypatch.delenv("EPGATE_KEY", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(Path(epgate.__file__).parents[1]), prepend=os.pathsep)
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the installed `epgate` command in this process, requires an exit code, and returns what was printed."""

    def run(code, line):
        monkeypatch.setattr(sys, "argv", ["epgate", *shlex.split(line)])
        with pytest.raises(SystemExit) as leaving:
            entry_points(group="console_scripts")["epgate"].load()()
        text = "".join(capsys.readouterr())
        assert (leaving.value.code or 0) == code, text
        return text

    return run
