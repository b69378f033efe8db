"""A user's project, in which pytest, scripts and the command run as processes of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from epgate.harness.admission.receipt_files import read_receipts

REPOSITORY = Path(__file__).parents[2]
TRANSPORT = """
import os

from epgate.subjects.transports.all_to_all import AllToAll

with open("imports.log", "a") as log:
    print(os.environ.get("WORLD_SIZE"), file=log)


class MyTransport(AllToAll):
    pass
"""


class User:
    def __init__(self, folder):
        self.folder = folder
        self.write("my_transport.py", TRANSPORT)
        self.write("pytest.ini", "")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def copy_from_manual(self, name):
        manual = (REPOSITORY / "docs/pytest.md").read_text()
        self.write(name, re.search(rf"```\w+\n(# {re.escape(name)}\n.*?)```", manual, re.DOTALL)[1])

    def python(self, *words):
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=600)
        return done.returncode, done.stdout + done.stderr

    def pytest(self, *words):
        return self.python("-m", "pytest", "-p", "epgate.harness.pytest_plugin", "-rA", *words)

    def verify(self, rule, subject="my_transport.py:MyTransport"):
        self.write("policy.toml", f'trust = ".epgate/local.key.pub"\n[[require]]\nsubject = "{subject}"\n{rule}')
        return self.python("-m", "epgate", "verify", ".epgate/receipts", "--policy", "policy.toml")

    def receipts(self, folder=".epgate/receipts"):
        return read_receipts([self.folder / folder], None).receipts


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("PYTEST_", "EPGATE_"))]:
        if name != "PYTEST_CURRENT_TEST":
            monkeypatch.delenv(name)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "200")
    return User(tmp_path)
