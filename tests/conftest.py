import os
import subprocess
import sys
from pathlib import Path

import pytest

from epgate.harness.admission.receipt_files import read_receipts

ROOT = Path(__file__).parents[1]

# Tests run side by side, and start ranks. Thread pools would only fight them for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that start ranks through the fixtures below are slow."""
    for item in items:
        if {"measure", "on_ranks"} & set(getattr(item, "fixturenames", ())):
            item.add_marker("slow")


@pytest.fixture
def on_ranks(tmp_path):
    """Calls a script's `run_rank(rank, folder, *arguments)` on each rank, and returns how many ranks finished."""

    def run(script, world, *arguments):
        command = [sys.executable, ROOT / "tests/launch_ranks.py", script, str(world), tmp_path, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return len(list(tmp_path.glob("finished-*")))

    return run


@pytest.fixture
def measure(tmp_path):
    """`epgate run` with these options, each given once for each of its values -> the receipts."""

    def run(status, **options):
        words = [f"--{name}={value}" for name, values in options.items() for value in values]
        command = [sys.executable, ROOT / "run_gates.py", "run", "--out", tmp_path / "out", "--timeout=300", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stdout + done.stderr
        receipt_files = read_receipts([tmp_path / "out"], None)
        assert not receipt_files.rejected
        return receipt_files.receipts

    return run
