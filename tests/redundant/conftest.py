import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from epgate.receipts.schema import Receipt

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load_table():
    if not (path := os.environ.get("EPGATE_TEST_LOAD_TABLE")):
        pytest.skip("EPGATE_TEST_LOAD_TABLE names no measured load table of 64 experts")
    return Path(path).resolve()


@pytest.fixture
def measure(tmp_path):
    """`epgate run` with these options, each given once for each of its values -> the receipts."""

    def run(status, **options):
        words = [f"--{name}={value}" for name, values in options.items() for value in values]
        command = [sys.executable, ROOT / "run_gates.py", "run", "--out", tmp_path / "out", "--timeout=300", *words]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stdout + done.stderr
        payloads = [json.loads(file.read_bytes())["payload"] for file in (tmp_path / "out").rglob("*.json")]
        return [Receipt.model_validate(json.loads(base64.b64decode(payload))["predicate"]) for payload in payloads]

    return run
