import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_refusals_checkpoints_and_few_slots_on_two_ranks(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(HERE.parents[1]), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, HERE / "two_ranks.py", tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
