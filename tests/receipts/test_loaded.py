"""The guard judges the code that this process has loaded, whatever the files hold by now."""

import importlib
import os
import py_compile
import sys

import pytest

from epgate.harness.provenance.freshness import Checkout, Running

GOOD = """\
import functools, helper
from dataclasses import dataclass
from math import floor as rounded

SCALE = 1
TILES = {"m": 64}
PICK = helper.first
CALLS = 0
SEEN = {}

@functools.cache
def tile(n, step=8):
    return n * step

def plain(n, step=4):
    global CALLS
    CALLS += 1
    SEEN[n] = step

@dataclass
class Handle:
    rows: int = 2

class Mine(helper.First):
    kind = "transport"; pass

    @staticmethod
    def combine(rows):
        return rows + 1
"""
HELPER = "def first(): ...\ndef second(): ...\nclass First: ...\nclass Second: ...\nLEVEL = 1\n"


@pytest.fixture
def refusal(project, monkeypatch):
    """Measures the good files. Then imports these in their place, restores the good ones, and asks the guard."""
    good = {"mine.py": GOOD, "helper.py": HELPER}

    def put(files):
        for name, text in files.items():
            (project.folder / name).write_text(text)

    def refusal(loaded, then=lambda module: None):
        put(good | loaded)
        module = importlib.import_module("mine")
        subject = module.Mine
        put(good)
        then(module)
        return Checkout(project.spec, running=Running(subject)).evidence("", receipt).stale

    put(good)
    receipt = project.receipt()
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield refusal
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)


def test_the_measured_code_is_admitted_after_it_has_run(refusal):
    assert refusal({}, lambda module: module.plain(3)) is None


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("rows + 1", "rows + 2", "Mine.combine"),
        ("n * step", "n + step", "tile"),
        ("SCALE = 1", "SCALE = 2", "SCALE"),
        ("SCALE = 1", "", "SCALE"),
        ('"m": 64', '"m": 32', "TILES"),
        ("helper.first", "helper.second", "PICK"),
        ("step=4", "step=5", "plain"),
        ("rows: int = 2", "rows: int = 3", "Handle.rows"),
        ("helper.First", "helper.Second", "the bases of Mine"),
        ("; pass", "; chunk = 3", "Mine.chunk"),
        ("floor as", "ceil as", "rounded"),
    ],
)
def test_a_broken_subject_whose_file_was_restored_is_refused(refusal, old, new, name):
    assert (
        refusal({"mine.py": GOOD.replace(old, new)})
        == f"this process has loaded other code than mine.py holds ({name})"
    )


def test_so_is_a_broken_module_that_it_imported(refusal):
    assert "helper.py holds (LEVEL)" in refusal({"helper.py": HELPER.replace("= 1", "= 2")})


def test_importing_the_restored_file_again_does_not_mend_the_class_in_hand(refusal):
    assert "Mine.combine" in refusal({"mine.py": GOOD.replace("rows + 1", "rows + 2")}, importlib.reload)


@pytest.mark.parametrize(("name", "value"), [("SCALE", 2), ("plain", lambda n: n)])
def test_what_the_trainer_patched_is_refused(refusal, name, value):
    assert f"({name})" in refusal({}, lambda module: setattr(module, name, value))


def test_bytecode_that_python_takes_for_fresh_is_refused(refusal, project):
    def leave_stale_bytecode(module):
        file = project.folder / "helper.py"
        file.write_text(HELPER.replace("= 1", "= 2"))
        py_compile.compile(file, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
        before = file.stat()
        file.write_text(HELPER)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert "cached bytecode" in refusal({}, leave_stale_bytecode)
