"""The adapters' logic on the imitation. tests/gpu/test_deepep.py runs the same checks on DeepEP."""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_every_check_holds_on_every_rank(tmp_path):
    command = [sys.executable, HERE / "on_ranks.py", "cpu", "4", tmp_path]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(HERE.parents[1])}, check=True, timeout=300)
    for rank in range(4):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results
        assert not any(results.values()), "\n".join(filter(None, results.values()))
