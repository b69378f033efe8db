import os
import subprocess
import sys
from pathlib import Path


def test_every_byte_in_every_position_survives_all_to_all(tmp_path):
    script = Path(__file__).with_name("scale_ranks.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env["PYTHONPATH"] = str(script.parents[2])
    command = [sys.executable, script, tmp_path / "store"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.stdout.split().count("intact") == 4, done.stderr
