import importlib
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.catalogue import modes
from epgate.harness.admission.receipt_files import read_receipts
from epgate.subjects.declaration import DISTRIBUTED
from epgate.subjects.protocols import Geometry

ROOT = Path(__file__).parents[1]
GEOMETRY = Geometry(hidden=48, experts=12, top_k=4, intermediate=24, max_tokens=20)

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


@pytest.fixture
def context_of(monkeypatch):
    """One case in this process. A kind that takes a group gets one of a single rank."""
    import torch  # only now, so that it sees OMP_NUM_THREADS
    import torch.distributed as dist

    from epgate.gates.core.context import RankContext
    from epgate.harness.ranks.conformance import declaration_of
    from epgate.subjects.lifetime import run_cleanups

    def make(subject, case=None, seed=0):
        case, declared = case or Case("", GEOMETRY, RoutingSample("balanced")), declaration_of(subject, {})
        if declared.kind in DISTRIBUTED and not dist.is_initialized():
            monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        group = dist.group.WORLD if declared.kind in DISTRIBUTED else None
        return RankContext(case, seed, 0, 1, torch.device("cpu"), group, declared, subject, {}, lambda: None)

    yield make
    if dist.is_initialized():
        run_cleanups()
        dist.destroy_process_group()


@pytest.fixture
def first_finding(context_of):
    """What the named gates, or all that need no ranks, say of a subject in this process; None if they pass it."""
    from epgate.gates.core.context import Abandoned

    def run(subject, *gates):
        declared, compared = context_of(subject).declared, 0
        for mode in modes(declared.kind, declared.limits.model_dump(), declared.features, "cpu"):
            if mode.barred_by or (mode.gate.name not in gates if gates else mode.on_ranks):
                continue
            gate = importlib.import_module(f"epgate.gates.{mode.gate.module}")
            for seed, case in enumerate(gate.cases(CaseBuilder(GEOMETRY, 1, "cpu", declared, mode.routing))):
                if declared.limits.excludes(case.geometry, None, "cpu"):
                    continue
                context = context_of(subject, case, seed)
                with suppress(Abandoned):
                    gate.run(context)
                if context.check.findings:
                    return context.check.findings[0].message
                compared += context.check.elements
        assert compared
        return None

    return run
