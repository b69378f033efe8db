"""The adapters' logic on the imitation, and on DeepEP itself where it can run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from epgate.subjects.adapters.deepep.library import obstacle

HERE = Path(__file__).parent


@pytest.mark.parametrize(("device", "world"), [("cpu", 4), ("cuda", 8)], ids=["imitation", "deepep"])
def test_every_check_holds_on_every_rank(device, world):
    if device == "cuda" and (reason := obstacle(world, low_latency=True)):
        pytest.skip(reason)
    path = os.pathsep.join([str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, HERE / "on_ranks.py", device, str(world)]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "check_buffers_are_shared_and_destroyed_once" in done.stdout
