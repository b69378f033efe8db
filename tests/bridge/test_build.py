"""The first-use build, in fresh processes with a cache of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from epgate.subjects.bridge import backend, build
from epgate.subjects.bridge.subject import BridgeExperts
from epgate.subjects.protocols import Geometry

# Forks after the imports, as ranks do. Each child prints the reason, or what runs its library.
RANKS = """
import os, sys
from epgate.subjects.bridge.build import library
for _ in range({count}):
    if not os.fork():
        os.write(1, (library("cpu")[1] + "\\n").encode())
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range({count})]))
"""


def start(cache, count=1, **variables):
    env = os.environ | {"EPGATE_CACHE": str(cache), "PYTHONPATH": str(Path(__file__).parents[2]), **variables}
    script = RANKS.format(count=count)
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_many_ranks_build_once_and_later_ones_need_no_compiler(tmp_path):
    log, compiler = tmp_path / "log", tmp_path / "a compiler"
    compiler.write_text(f'#!/bin/sh\necho built >> "{log}"\nexec "{shutil.which("c++")}" "$@"\n')
    compiler.chmod(0o700)
    cache = tmp_path / "a cache"
    lines = start(cache, 8, CXX=str(compiler)) + start(cache, CXX="absent")
    assert [line.split()[0] for line in lines] == ["apache-tvm-ffi"] * 9
    assert log.read_text() == "built\n"
    assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".so"]


@pytest.fixture
def library(monkeypatch, tmp_path):
    monkeypatch.setenv("EPGATE_CACHE", str(tmp_path))
    return build.library.__wrapped__


def test_without_tvm_ffi(library, monkeypatch):
    monkeypatch.setitem(sys.modules, "tvm_ffi", None)
    assert library("cpu") == (None, "apache-tvm-ffi is not installed")


def test_without_a_compiler(library, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    assert library("cpu") == (None, "no C++ compiler was found")


def test_a_failed_build_warns_and_leaves_no_library(library, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        assert library("cpu") == (None, "the native library could not be built or loaded")
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]


def test_a_cache_that_cannot_be_made_falls_back(library, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("EPGATE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        assert library("cpu")[0] is None


def test_the_subject_builds_before_its_cases_and_runs_if_it_cannot(monkeypatch, layer_inputs):
    asked, geometry = [], Geometry(24, 4, 3, 8, 9)
    monkeypatch.setattr(backend, "library", lambda device: asked.append(device) or (None, "no compiler"))
    assert BridgeExperts.unavailable("cpu", 1, geometry) is None and asked == ["cpu"]
    subject = BridgeExperts(geometry, torch.device("cpu"))
    subject.forward(*layer_inputs()[:5])
    assert {"metadata: PyTorch fallback (no compiler)", "grouped GEMM: PyTorch fallback (no compiler)"} <= {
        *subject.receipt_notes()
    }
