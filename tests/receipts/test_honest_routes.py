"""Ordinary things that engineers do after a real run, none of which may admit code that was not measured."""

import base64
import contextlib
import copy
import json
import os
import shutil
import subprocess
import sys

import pytest

from epgate.receipts import keys

TOOLS = sys.platform == "linux" and all(map(shutil.which, ("cc", "c++", "make", "ninja")))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TOOLS, reason="needs Linux with cc, c++, make and ninja")]

SUBJECT = """\
import ctypes, json, os, subprocess, sys
from pathlib import Path

from own_transport import MyTransport

HERE = Path(__file__).parent
{top}


class Mine(MyTransport):
    def __init__(self, group, geometry, device, table=None):
        super().__init__(group, geometry, device)
        self.tokens, self.table = geometry.max_tokens, table

    def combine(self, rows, handle):
        return super().combine(rows * ({scale}), handle)
"""
TRAINER = """\
import os, pathlib, sys, epgate
sys.path.insert(0, os.getcwd())
{before}
from mine import Mine
{after}
sizes = dict(hidden=128, experts=64, top_k=8, intermediate=32)
try:
    epgate.require_admitted(Mine, policy="policy.toml", receipts="out", device="cpu", world=2, geometry=sizes,
                            backward=False, inactive_slots=False, options={options!r}, tokens={tokens})
except epgate.NotAdmitted as error:
    print(error)
    sys.exit(3)
"""
POLICY = (
    'trust = ["key.pub"]\n[[require]]\nsubject = "mine.py:Mine"\nworld = 2\ngates = "delivery"\nrouting = "balanced"\n'
)
ONE = "int scale(void) { return 1; }\n"


EDITABLE = """\
import importlib.util, sys

class Finder:
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, {!r}) if name == "edited" else None

sys.meta_path.append(Finder)
"""
USES_FILES = """\
import deep_ep, edited, fastmoe, torch
from torch.utils.cpp_extension import load

EXTENSION = load("extension", [str(HERE / "k.cc")], extra_include_paths=[str(HERE / "inc")], is_python_module=False)
subprocess.run(["flock", HERE, "make", "-C", HERE], check=True)
NATIVE = [ctypes.CDLL(path) for path in (EXTENSION, HERE / "made.so", HERE / "linking.so")]
HUB = torch.hub.load(torch.hub.get_dir() + "/team_kernels_main", "scale", source="local")
TUNED = json.loads((HERE / "tuning.json").read_text())
"""
BUILDS_ONCE = """\
import fastmoe

if not (HERE / "k.so").exists():
    subprocess.run(["cc", "-g", "-shared", "-fPIC", "-DN=1", HERE / "k.c", "-o", HERE / "k.so"], check=True)
K = ctypes.CDLL(HERE / "k.so")
os.getenv("RANK"), os.getenv("MY_API_TOKEN")
"""
WAITS_FOR_THE_INSTALLER = """\
import fastmoe, time

def wait():
    (HERE.parent / "asked").touch()
    while not os.access(HERE.parent / "done", os.F_OK):
        time.sleep(0.05)
    return 1
"""


class Team:
    """A checkout with a policy, a home and a folder of installed packages."""

    def __init__(self, top, repository):
        self.top, self.folder, self.home, self.site = top, top / "work/project", top / "home", top / "env/site-packages"
        self.site.mkdir(parents=True)
        self.home.mkdir()
        self.repository, self.options, self.path = repository, {}, []
        private, public = keys.generate()
        example = (repository / "examples/own_transport.py").read_text()
        self.write({"key": private.decode(), "key.pub": public.decode(), "own_transport.py": example})
        self.write({"policy.toml": POLICY})
        self.wheel("fastmoe", "1.0", {"fastmoe/__init__.py": "SCALE = 1\n"})

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)

    def subject(self, top="", scale="1"):
        self.write({"mine.py": SUBJECT.format(top=top, scale=scale)})

    def wheel(self, name, version, files):
        self.write({self.site / file: text for file, text in files.items() if text is not None})
        info = self.site / f"{name}-{version}.dist-info"
        self.write({info / "METADATA": f"Name: {name}\nVersion: {version}\n"})
        self.write({info / "RECORD": "".join(f"{file},,\n" for file in files)})

    def compile(self, source, target, *flags):
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", target, *flags], input=source.encode(), check=True)

    def python(self, *words, path=(), **variables):
        # Python takes a .pyc as fresh after an edit of the same size in the same second, which tests make.
        for cache in list(self.top.rglob("__pycache__")):
            shutil.rmtree(cache)
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "EPGATE_"))}
        entries = os.pathsep.join(map(str, [self.repository, *path, *self.path, self.site]))
        environment |= {"HOME": str(self.home), "PYTHONPATH": entries, "COLUMNS": "200", **variables}
        done = subprocess.run(
            [sys.executable, "-P", *words],
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        self.said = done.stdout + done.stderr
        return done.returncode

    def run(self, *more, expect=0, **how):
        words = "--subject mine.py:Mine --world 2 --gate delivery --routing balanced --key key --out out --timeout 300"
        options = [f"--option={name}={json.dumps(value)}" for name, value in self.options.items()]
        assert self.python("-m", "epgate", "run", *words.split(), *options, *more, **how) == expect, self.said

    def verify(self, out="out", **how):
        return self.python("-m", "epgate", "verify", out, "--policy", "policy.toml", **how)

    def guard(self, before="", after="", tokens=24, **how):
        return self.python("-c", TRAINER.format(before=before, after=after, options=self.options, tokens=tokens), **how)

    def move(self, *without):
        """To a fresh checkout on a fresh machine."""
        moved = self.top / "deeper/down/checkout"
        shutil.copytree(self.folder, moved, ignore=shutil.ignore_patterns(*without))
        self.folder, self.home = moved, self.top / "other-home"

    def signed(self):
        return "".join(
            base64.b64decode(json.loads(p.read_text())["payload"]).decode() for p in self.folder.glob("out/*.json")
        )

    @contextlib.contextmanager
    def changed(self, files):
        """Afterwards they have their old dates too, so that no later test builds anything again."""
        before = [(path, path.read_bytes(), path.stat()) for path in (self.folder / name for name in files)]
        self.write(files)
        try:
            yield
        finally:
            for path, content, status in before:
                path.write_bytes(content)
                os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def refuses(self, code, why):
        return code == 3 and why in self.said


@pytest.fixture
def team(tmp_path, repository):
    return Team(tmp_path, repository)


@pytest.fixture(scope="module")
def measured(tmp_path_factory, repository):
    """One run of a subject that uses a file of every sort. What make builds is there before it."""
    team = Team(tmp_path_factory.mktemp("measured"), repository)
    team.write({"k.cc": '#include <k.h>\nextern "C" int scale() { return N; }\n', "inc/k.h": "#define N 1\n"})
    team.write(
        {"Makefile": "made.so: k.o\n\tcc -shared -o $@ $<\nk.o: src/k.c\n\tcc -fPIC -c -o $@ $<\n", "src/k.c": ONE}
    )
    subprocess.run(["make", "-s", "-C", team.folder], check=True)

    linked = team.site / "vendor/lib/libcomm.so"
    team.compile("int comm(void) { return 1; }", linked)
    team.wheel("vendor_comm", "1.0", {"vendor/lib/libcomm.so": None})
    flags = [f"-L{linked.parent}", f"-Wl,-rpath,{linked.parent}", "-lcomm"]
    team.compile("int comm(void); int scale(void) { return comm(); }", team.folder / "linking.so", *flags)

    egg = team.site / "sgl_deep_ep-1.2.1-py3.11.egg"
    team.path = [egg]
    team.write({egg / "EGG-INFO/PKG-INFO": "Name: sgl-deep-ep\nVersion: 1.2.1\n"})
    team.write({egg / "EGG-INFO/top_level.txt": "deep_ep\n", egg / "deep_ep/__init__.py": "SCALE = 1\n"})

    team.write({"../a/edited.py": "SCALE = 1\n", "../b/edited.py": "SCALE = 2\n"})
    team.write({team.site / "sitecustomize.py": "import __editable___finder\n"})
    team.write({team.site / "__editable___finder.py": EDITABLE.format(str(team.top / "work/a/edited.py"))})

    hub = team.home / ".cache/torch/hub/team_kernels_main"
    team.write({hub / "hubconf.py": "from scaling import scale\n", hub / "scaling.py": "def scale():\n    return 1\n"})

    named = team.top / "tables/h100.json"
    team.options = {"table": str(named)}
    team.write({"tuning.json": "1", named: "1", "policy.toml": POLICY + f'options = {{ table = "{named}" }}\n'})
    team.subject(USES_FILES, "TUNED * json.loads(Path(self.table).read_text())")
    team.run()
    assert team.verify() == 0, team.said
    return team


@pytest.fixture(scope="module")
def built(tmp_path_factory, repository):
    """One run of a subject that compiles on first use and reads variables, and then a trainer somewhere else."""
    team = Team(tmp_path_factory.mktemp("built"), repository)
    team.write({"k.c": ONE.replace("1", "N")})
    team.subject(BUILDS_ONCE, "2 if os.environ.get('MY_' + 'FAST') else 1")
    team.run(MY_API_TOKEN="hunter2hunter2")
    team.move("*.so")
    assert team.guard(RANK="5", MY_API_TOKEN="another", UNRELATED="1", NCCL_DEBUG="INFO") == 0, team.said
    return team


@pytest.mark.parametrize(
    ("file", "why"),
    [
        ("inc/k.h", "inc/k.h has changed"),
        ("src/k.c", "src/k.c has changed"),
        ("../../env/site-packages/vendor/lib/libcomm.so", "files of vendor_comm 1.0 differ"),
        (
            "../../env/site-packages/sgl_deep_ep-1.2.1-py3.11.egg/deep_ep/__init__.py",
            "files of sgl-deep-ep 1.2.1 differ",
        ),
        ("../../home/.cache/torch/hub/team_kernels_main/scaling.py", "scaling.py has changed"),
        ("tuning.json", "tuning.json has changed"),
        ("../../tables/h100.json", "h100.json has changed"),
    ],
    ids=["header", "make", "linked wheel", "egg", "torch.hub", "table", "table by option"],
)
def test_a_change_to_anything_that_the_ranks_used_is_stale(measured, file, why):
    with measured.changed({file: "2"}):
        assert measured.refuses(measured.verify(), why), measured.said


def test_a_development_checkout_on_the_import_path_is_judged_in_place_of_the_library(measured):
    measured.write({"../dev/fastmoe/__init__.py": "SCALE = 2\n"})
    assert measured.refuses(measured.verify(path=[measured.top / "work/dev"]), "another copy"), measured.said


def test_an_editable_install_that_points_at_another_worktree_is_stale(measured):
    with measured.changed(
        {measured.site / "__editable___finder.py": EDITABLE.format(str(measured.top / "work/b/edited.py"))}
    ):
        assert measured.refuses(measured.verify(), "edited.py has changed"), measured.said


def test_an_egg_is_pinned_by_the_name_that_it_is_imported_by_and_the_guard_admits_it(measured):
    pinned = (measured.folder / "policy.toml").read_text() + 'libraries = { deep_ep = "1.2.1" }\n'
    with measured.changed({"policy.toml": pinned}):
        assert measured.guard() == 0, measured.said


def test_another_checkout_on_a_machine_with_no_libraries_verifies_and_says_what_it_could_not_check(measured):
    other = copy.copy(measured)
    other.move("made.so", "*.o")
    other.site, other.path = other.top / "nothing", [other.top / "work/a"]
    assert other.verify() == 0, other.said
    assert all(name in other.said for name in ("vendor_comm 1.0 is not", "scaling.py is not", "made.so", "torch"))
    assert measured.top.name not in measured.signed()


def test_a_build_that_is_up_to_date_still_binds_its_header(measured, tmp_path):
    objects = {path: path.stat().st_mtime_ns for path in measured.top.rglob("*.o")}
    measured.run("--out=warm", EPGATE_CACHE=str(tmp_path))
    assert objects and all(path.stat().st_mtime_ns == built for path, built in objects.items())
    with measured.changed({"inc/k.h": "#define N 2\n"}):
        assert measured.refuses(measured.verify("warm"), "inc/k.h has changed"), measured.said


def test_the_guard_refuses_another_build_of_what_the_subject_compiled(built):
    with built.changed({"k.so": ""}):
        built.compile(ONE.replace("1", "N"), built.folder / "k.so", "-DN=2")
        assert built.refuses(built.guard(), "k.so is another build"), built.said


def test_the_guard_refuses_a_variable_that_selects_another_path(built):
    assert built.refuses(built.guard(MY_FAST="1"), "MY_FAST was unset"), built.said
    assert (built.verify(), "MY_API_TOKEN" in built.said, "hunter2" in built.signed()) == (0, True, False)


def test_the_guard_judges_the_code_that_is_loaded(built):
    edit = "p = pathlib.Path('mine.py'); good = p.read_text(); p.write_text(good.replace('else 1', 'else 2'))"
    assert built.refuses(built.guard(before=edit, after="p.write_text(good)"), "Mine.combine"), built.said


def test_a_library_that_is_installed_again_during_the_run_voids_it(team):
    team.subject(WAITS_FOR_THE_INSTALLER, "fastmoe.SCALE * wait()")
    script = (
        f"until [ -e asked ]; do sleep 0.05; done; echo 'SCALE = 2' > '{team.site}/fastmoe/__init__.py'; touch done"
    )
    with subprocess.Popen(["sh", "-c", script], cwd=team.folder.parent) as installer:
        try:
            team.run(expect=3)
        finally:
            installer.kill()
    assert "fastmoe changed while" in team.said
    assert team.verify() == 3


def test_a_comment_does_not_clear_a_failure_that_no_pass_reached(team):
    team.subject(scale="__import__('large').SCALE if self.tokens > 100 else 1")
    team.write({"large.py": "SCALE = 2\n"})
    team.run()
    team.run("--tokens=240", "--shrink=0", expect=1)
    team.write({"large.py": "SCALE = 2  # to be looked into\n"})
    assert team.refuses(team.verify(), "failed at 240 tokens"), team.said
    (advice,) = (line.split() for line in team.said.splitlines() if line.strip().startswith("epgate run"))
    assert team.python("-m", *advice, "--shrink=0") == 1, team.said
