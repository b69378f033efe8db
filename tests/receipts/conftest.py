"""A small project with a key, a subject and a policy, and receipts for it that no rank had to earn."""

import functools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import pytest
import typer
from securesystemslib.dsse import Envelope

from epgate.gates.core.catalogue import modes
from epgate.harness.commands.verify import verify
from epgate.harness.errors import UsageError
from epgate.harness.provenance.code import bind
from epgate.harness.provenance.digests import sha256_of
from epgate.harness.provenance.freshness import Checkout, Running
from epgate.harness.provenance.interposer import preloading
from epgate.harness.provenance.spec import parse
from epgate.harness.provenance.suite import suite_digest
from epgate.harness.run.signing import open_signer, receipt_path
from epgate.receipts import keys
from epgate.receipts.schema import Code, Receipt

GEOMETRY = {"hidden": 128, "experts": 64, "top_k": 8, "intermediate": 32, "max_tokens": 24}
SETTING = {"device": "cpu", "backend": "gloo", "topology": "cpu-processes", "geometry": GEOMETRY}
suite = functools.cache(suite_digest)
RANK = """
import json, sys
from epgate.harness.provenance.interposer import preloading
from epgate.harness.provenance.spec import SubjectSpec, load
from epgate.harness.provenance.tracer import Tracer
tracer = Tracer()
subject = load(SubjectSpec(**json.loads(sys.argv[1])))
seen = tracer.drain()
value = subject().work()
print(json.dumps([value, seen + tracer.drain(), tracer.drain()]))
"""


@dataclass
class Said:
    code: int
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Project:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.out = folder / "receipts"
        self.out.mkdir()
        (folder / "mine.py").write_text("import helper\n\n\nclass Mine:\n    kind = 'transport'\n")
        (folder / "helper.py").write_text("SCALE = 1\n")
        self.spec = parse("mine.py:Mine", folder)
        self.signing = self.key("ci")

    def key(self, name):
        private, public = keys.generate()
        (self.folder / f"{name}.key").write_bytes(private)
        (self.folder / f"{name}.key.pub").write_bytes(public)
        return open_signer(self.folder / f"{name}.key")

    def receipt(self, world=8, *, only=None, change=None, subject=None, setting=None, seen=(), **fields):
        """All modes pass. `only` keeps some; `change` maps a gate, or a gate and routing, to other fields."""
        spec, helper = self.spec, str(self.folder / "helper.py")
        code = bind(spec, [["module", helper, sha256_of(helper), "helper"], *seen], (), (subject or {}).get("options"))
        subject = {"name": spec.name, "kind": "transport", "limits": {}, "features": (), "code": code} | (subject or {})
        setting = SETTING | {"world": world} | (setting or {})
        results = []
        for mode in modes(subject["kind"], subject["limits"], subject["features"], setting["device"]):
            if (mode.on_ranks or world == 1) and (only is None or only(mode)):
                result = {"gate": mode.gate.name, "routing": mode.routing, "direction": mode.gate.direction}
                result |= {"verdict": "not_measured" if mode.barred_by else "passed", "cases": 2, "elements": 9}
                result |= {"output_sha256": "0" * 64} | (change or {}).get(mode.gate.name, {})
                results.append(result | (change or {}).get((mode.gate.name, mode.routing), {}))
        environment = {"epgate": "0.1.0", "python": "3.11", "torch": "2.13.0+cpu", "platform": "linux"}
        record = {"run": "r", "created": datetime.now(UTC), "complete": True, "seed": 0, "suite": suite(), "git": None}
        record |= {"environment": environment, "subject": subject, "setting": setting, "results": results}
        return Receipt.model_validate(record | fields)

    def measure(self, world=8, *, signing=None, out=None, **changes):
        return self.save(self.receipt(world, **changes), out, signing)

    def save(self, receipt, out=None, signing=None):
        (signing or self.signing).overwrite(receipt, path := receipt_path(receipt, out or self.out))
        return path

    def measure_in_format_1(self, world=8, **changes):
        path = self.measure(world, **changes)
        signed = Envelope.from_dict(json.loads(path.read_bytes()))
        signed = Envelope(signed.payload.replace(b'"format":2', b'"format":1'), signed.payload_type, {})
        signed.sign(self.signing.signer)
        path.write_text(json.dumps(signed.to_dict()))
        return path

    def policy(self, rule="world = 8", top="", trust='"ci.key.pub"'):
        path = self.folder / "policy.toml"
        path.write_text(f'trust = [{trust}]\n{top}\n[[require]]\nsubject = "mine.py:Mine"\n{rule}\n')
        return path

    def call(self, command, *arguments, **options):
        self._capsys.readouterr()
        with pytest.raises((typer.Exit, UsageError)) as ended:
            command(*arguments, **options)
        if isinstance(ended.value, UsageError):
            return Said(2, str(ended.value))
        return Said(int(ended.value.exit_code), self._capsys.readouterr().out)

    def verify(self, rule="world = 8", top="", trust='"ci.key.pub"', **options):
        return self.call(verify, [self.out], self.policy(rule, top, trust), **options)


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EPGATE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.delenv("EPGATE_KEY", raising=False)
    return Project(folder, capsys)


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[2]


@pytest.fixture
def write(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.fixture
def trace(tmp_path, repository):
    def trace(text, path=(), preload=True, **variables):
        spec = parse(text, tmp_path)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [repository, *path]))} | variables
        environment = preloading(environment) if preload else environment
        command = [sys.executable, "-P", "-c", RANK, json.dumps(asdict(spec))]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=False
        )
        assert done.returncode == 0, done.stderr
        value, seen, again = json.loads(done.stdout)
        assert again == []
        return value, seen, spec

    return trace


@dataclass
class Measured:
    code: Code
    receipt: Receipt
    folder: Path

    def evidence(self, **how):
        return Checkout(parse("s.py:S", self.folder), **how).evidence("", self.receipt)

    def stale(self):
        return self.evidence().stale

    def refusal(self, ignored=()):
        return self.evidence(running=Running(ignored_variables=ignored)).stale

    def unbound(self, reason):
        return next((item.names for item in self.code.unbound if item.reason == reason), ())

    def copied(self, *without):
        to = self.folder.parent / "other/checkout"
        return Measured(
            self.code, self.receipt, shutil.copytree(self.folder, to, ignore=shutil.ignore_patterns(*without))
        )


@pytest.fixture
def measure(project, write, trace, tmp_path):
    """A subject in work/ whose one method has this body."""

    def measure(body, top="", **how):
        lines = "".join(f"        {line}\n" for line in body.split("\n"))
        header = "import ctypes, json, os, subprocess, sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n"
        write({"work/s.py": f"{header}{top}\nclass S:\n    def work(self):\n{lines}"})
        _, seen, _ = trace("work/s.py:S", **how)
        code = bind(parse("s.py:S", tmp_path / "work"), seen)
        return Measured(code, project.receipt(subject={"code": code}), tmp_path / "work")

    return measure
