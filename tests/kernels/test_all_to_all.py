"""All-to-all on four real ranks, as a trainer would use it. The ranks start once and go through every scenario."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import psutil

RANKS = Path(__file__).with_name("all_to_all_ranks.py")


def test_every_scenario_on_every_rank(tmp_path):
    loopback = next(name for name in psutil.net_if_addrs() if name in ("lo", "lo0"))
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": str(RANKS.parents[2])}
    done = subprocess.run(
        [sys.executable, RANKS, tmp_path / "store"], env=env, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr
    ranks = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    failures = [failure for outcomes in ranks for failure in outcomes.values() if failure]
    assert not failures, "\n".join(failures)
    names = [scenario.__name__ for scenario in runpy.run_path(str(RANKS))["SCENARIOS"]]
    assert [list(outcomes) for outcomes in ranks] == [names] * 4
