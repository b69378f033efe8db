"""What a trainer changes in its own process after the import. The ranks are plain processes without torch."""

import functools
import importlib
import sys
from types import SimpleNamespace

import pytest

from epgate.harness.provenance.code import bind
from epgate.harness.provenance.events import LeftOut
from epgate.harness.provenance.freshness import Checkout, Running
from epgate.harness.provenance.settled import settled_names
from epgate.harness.provenance.spec import parse
from epgate.harness.provenance.trainer import switches

SUBJECT = """\
import dataclasses, json, os, socket
from pathlib import Path

import fastmoe
from fastmoe import envs, silu

HERE = Path(__file__).parent
TILES = {"m": [64, 32]}
with open(HERE / "tuned.json") as file:
    TUNED = json.load(file)
FAST = os.environ.get("S_FAST", "0") in {"1", "true"}
LABEL = os.getenv("S_LABEL", "none")
RANK, HOST, PID = int(os.getenv("RANK", 0)), socket.gethostname(), os.getpid()
STATS = {"calls": 0}
SPLIT = 4
_PLAN = None

@dataclasses.dataclass
class Config:
    stages: int = 2

CONFIG = Config()

def set_split(split, plan=None):
    global SPLIT, _PLAN
    SPLIT, _PLAN = split, plan

def scale(rows):
    import torch.nn.functional as F
    return F.gelu(rows)

class S:
    sizes = [1, 2]

    def work(self):
        counts = STATS
        counts.update(calls=counts["calls"] + 1)
        return envs.FASTMOE_FUSED
"""
LIBRARY = {
    "fastmoe/__init__.py": "from fastmoe.core import Buffer, relu, silu\nBLOCKS = {'n': 128}\n",
    "fastmoe/core.py": """\
def silu(x): ...
def relu(x): ...
class Buffer:
    num_sms = 20
    def combine(self): ...
    @staticmethod
    def set_num_sms(count):
        Buffer.num_sms = count
""",
    "fastmoe/envs.py": """\
import os
def __getattr__(name):
    if name == "FASTMOE_FUSED":
        return os.getenv(name)
    raise AttributeError(name)
""",
    "fastmoe-1.0.dist-info/METADATA": "Name: fastmoe\nVersion: 1.0\n",
    "fastmoe-1.0.dist-info/RECORD": "fastmoe/__init__.py,,\nfastmoe/core.py,,\nfastmoe/envs.py,,\n",
    "liger.py": "def silu(x): ...\nclass Buffer: ...\n",
}


def compiled(function):
    """As torch.compile marks what it returns."""
    wrapper = functools.singledispatch(function)
    wrapper._torchdynamo_orig_callable = function
    return wrapper


@pytest.fixture
def trainer(project, write, trace, tmp_path, monkeypatch):
    """Measures the subject, then runs these statements here after importing it, and asks the guard."""
    site = tmp_path / "site-packages"
    write(
        {"work/s.py": SUBJECT, "work/tuned.json": '{"64": 1}'} | {site / name: text for name, text in LIBRARY.items()}
    )
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(tmp_path / "work")
    monkeypatch.setattr("epgate.harness.provenance.loaded._written_since_start", lambda path: False)
    _, seen, _ = trace("work/s.py:S", [site])
    spec = parse("s.py:S", tmp_path / "work")
    receipt = project.receipt(subject={"code": bind(spec, seen)})

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in ("s", "fastmoe", "liger")]:
            del sys.modules[name]

    def trainer(statements, at_import=(), **ignored):
        forget()
        with monkeypatch.context() as patch:
            for name, value in dict(at_import).items():
                patch.setenv(name, value)
            names = {name: importlib.import_module(name) for name in ("s", "fastmoe", "liger")}
        names |= {"compiled": compiled, "functools": functools, "__name__": "__main__"}
        exec(statements, names)
        return Checkout(spec, running=Running(names["s"].S, **ignored)).evidence("", receipt)

    trainer.code = receipt.subject.code
    yield trainer
    forget()


def test_what_the_trainer_changed_is_refused_by_name(trainer):
    for statements, name in {
        "s.TILES['m'][1] = 16": "s.TILES holds",
        "s.TUNED['128'] = 2": "s.TUNED holds",
        "s.FAST = True": "s.FAST holds",
        "s.CONFIG.stages = 3": "s.CONFIG holds",
        "s.S.sizes.append(3)": "s.S.sizes holds",
        "s.set_split(8)": "s.SPLIT holds",
        "s.scale = compiled(s.scale)": "(scale)",
        "s.S.work = compiled(s.S.work)": "(S.work)",
        "s.scale = liger.silu": "(scale)",
        "s.silu = fastmoe.relu": "(silu)",
        "mine = s.S(); mine.work = lambda: 0": "work of an instance of S",
        "mine = s.S(); mine.work = compiled(mine.work)": "work of an instance of S",
        "fastmoe.core.silu = lambda x: x": "patched fastmoe.core.silu",
        "fastmoe.core.silu = liger.silu": "patched fastmoe.core.silu",
        "fastmoe.core.Buffer = liger.Buffer": "patched fastmoe.core.Buffer",
        "fastmoe.Buffer.combine = lambda self: 0": "patched fastmoe.core.Buffer.combine",
        "fastmoe.envs.FASTMOE_FUSED = True": "patched fastmoe.envs.FASTMOE_FUSED",
        "fastmoe.BLOCKS['n'] = 64": "fastmoe.BLOCKS holds",
        "fastmoe.Buffer.set_num_sms(24)": "fastmoe.core.Buffer.num_sms holds",
    }.items():
        assert name in (trainer(statements).stale or "admitted"), statements
    assert "s.FAST holds" in trainer("", at_import={"S_FAST": "1"}).stale


def test_what_differs_between_honest_processes_is_admitted_and_named(trainer):
    used = "mine = s.S(); mine.work(); mine.work(); mine.log = print; s.scale = functools.cache(s.scale)"
    found = trainer(used, at_import={"RANK": "5"})
    assert (found.stale, found.doubts) == (None, ())
    left_out = next(item.names for item in trainer.code.unbound if item.reason == LeftOut.VALUES)
    assert left_out == ("HOST", "PID", "RANK", "STATS")
    found = trainer("s.set_split(4, plan=1)")
    assert (found.stale, found.doubts) == (None, ("These hold other values here than when it was measured: s._PLAN",))
    assert trainer("", at_import={"S_LABEL": "run 7"}, ignored_variables=["S_L*"]).stale is None
    patched = "fastmoe.core.relu = lambda x: x; s.TILES.clear()"
    assert trainer(patched, ignored_patches=["fastmoe.core.relu"]).stale
    assert trainer(patched, ignored_patches=["fastmoe.core.relu", "s.T*"]).stale is None


@pytest.mark.parametrize(
    ("source", "settled"),
    [
        ("def flag(name):\n    return os.getenv(name) == '1'\nX = flag('MY_FAST')", True),
        ("import torch\nX = {'wire': torch.bfloat16}", True),
        ("from helper import blocks\nX = blocks(2)", True),
        ("X = {'a', 'b'}", True),
        ("def flag(name):\n    return os.getenv(name)\nX = flag('LOCAL_RANK')", False),
        ("X = os.getenv('HF_TOKEN')", False),
        ("X = dict(os.environ)", False),
        ("X = os.cpu_count()", False),
        ("from helper import rank\nX = rank() + 1", False),
        ("import helper\nX = [helper.rank()]", False),
        (
            "import torch.distributed as dist\nX = 0\ndef start():\n    global X\n    X = dist.get_rank()\nstart()",
            False,
        ),
        ("import time\nX = {}\nfill(X, time.time())", False),
        ("Y = {'a', 'b'}\nX = list(Y)", False),
        ("X = open('/proc/cpuinfo').read()", False),
        ("from pathlib import Path\nX = Path(__file__).parent.name", False),
        ("try:\n    import wandb\n    X = True\nexcept ImportError:\n    X = False", False),
    ],
)
def test_a_name_is_settled_only_if_nothing_of_the_process_goes_into_it(source, settled):
    helper = b"import torch\ndef blocks(n):\n    return 64 * n\ndef rank():\n    return torch.distributed.get_rank()"
    assert settled_names({"s": f"import os\n{source}".encode(), "helper": helper})["s"]["X"] == settled


def test_torchs_own_functions_and_switches(trainer, project, monkeypatch):
    import torch

    monkeypatch.setattr(torch, "load", lambda file: None)  # the subject has only json's
    assert trainer("").stale is None
    monkeypatch.setattr(torch.nn.functional, "gelu", lambda x: x)
    assert trainer("").stale == "this process has patched torch.nn.functional.gelu"
    on_gpu = project.receipt(subject={"kind": "experts"}, setting={"device": "cuda"})
    assert not list(switches(on_gpu))
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    monkeypatch.setattr(torch, "get_default_dtype", lambda: torch.bfloat16)
    dtype, tf32 = switches(on_gpu)
    assert ("in torch.bfloat16" in dtype, "in TF32" in tf32) == (True, True)


def test_a_kernel_that_an_autotuner_timed_is_named_and_its_list_is_bound(measure):
    top = """\
class Autotuner:
    def __init__(self, configs):
        self.configs, self.cache = configs, {}
def autotune(configs):
    return lambda function: Autotuner(configs)
@autotune([64, 128])
def kernel(): ..."""
    measured = measure("kernel.cache[24] = 64", top)
    assert measured.unbound(LeftOut.AUTOTUNED) == ("kernel",)
    assert [name for values in measured.code.values for name, _ in values.digests] == ["kernel"]


def test_a_counter_is_seen_to_change_however_long_a_look_at_the_module_takes(measure):
    measured = measure("alias = CALLS; alias.append(1)", "TABLE, CALLS = list(range(19_000)), []")
    assert measured.unbound(LeftOut.VALUES) == ("CALLS",)
