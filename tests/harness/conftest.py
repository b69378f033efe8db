import base64
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from epgate.receipts.schema import Receipt

ROOT = Path(__file__).parents[2]


class Project:
    """A user's folder, in which the real command runs."""

    def __init__(self, folder):
        self.folder, self.started = folder, []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("EPGATE")}

    def start(self, *words, launcher=(), prefix=()):
        command = [*prefix, sys.executable, *launcher, str(ROOT / "run_gates.py"), *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=self.environment, **pipes))
        return self.started[-1]

    def finish(self, process):
        try:
            text, _ = process.communicate(timeout=600)
        finally:
            process.terminate()
        return process.returncode, text

    def __call__(self, *words, launcher=()):
        return self.finish(self.start(*words, launcher=launcher))

    def wait_until(self, condition):
        for _ in range(3000):
            if condition():
                return
            time.sleep(0.1)
        pytest.fail("it never came to that")

    def receipts(self):
        payloads = [json.loads(path.read_bytes())["payload"] for path in self.folder.glob(".epgate/receipts/**/*.json")]
        return [Receipt.model_validate(json.loads(base64.b64decode(payload))["predicate"]) for payload in payloads]


@pytest.fixture
def project(tmp_path):
    yield (project := Project(tmp_path))
    for process in project.started:  # a failed test's run would slow all that follow
        process.terminate()


@pytest.fixture
def torchrun():
    """Its first words, with a port that is kept from the other tests' ranks. Its store may still listen there."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address, port = holder.getsockname()
        yield ["-m", "torch.distributed.run", "--master-addr", address, "--master-port", str(port)]


@pytest.fixture
def root():
    return ROOT
