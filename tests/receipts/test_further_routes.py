"""Changes beside the files that a subject opened. The ranks here are plain processes without torch."""

import importlib
import shutil
import subprocess
import sys

import pytest

from epgate.harness.provenance.digests import sha256_of
from epgate.harness.provenance.events import LeftOut
from epgate.harness.provenance.freshness import Checkout, Running
from epgate.harness.provenance.spec import parse


@pytest.mark.parametrize("named", ["tables/t.json", "tables", "."])
def test_an_option_that_points_into_the_first_checkout_is_followed_there(project, write, tmp_path, named):
    write({"project/tables/t.json": "1", "project/t.json": "0", "other/tables/t.json": "1", "other/t.json": "0"})
    write({f"other/{name}": (project.folder / name).read_text() for name in ("mine.py", "helper.py")})
    table, options = project.folder / "tables/t.json", {"table": str(project.folder / named)}
    seen = [["file", str(path), sha256_of(path)] for path in (table, project.folder / "t.json")]
    project.measure(subject={"options": options}, seen=seen)
    receipt = project.receipt(subject={"options": options}, seen=seen)

    def verify():
        return project.verify(f'world = 8\noptions = {{ table = "{options["table"]}" }}', root=tmp_path / "other")

    def guard():
        spec = parse("mine.py:Mine", tmp_path / "other")
        return Checkout(spec, running=Running(), options=options).evidence("", receipt).stale

    assert (verify().code, guard()) == (0, None)
    table.write_text("2")
    assert (verify().code, guard()) == (3, "the copy of tables/t.json that an option names has changed")
    table.unlink()
    assert (verify().code, "an option names" in verify().text, bool(guard())) == (0, True, named == "tables/t.json")


def test_an_absolute_path_in_a_bound_file_is_followed_from_another_checkout(measure, write, tmp_path):
    table = tmp_path / "work/t.json"
    write({table: "1", "work/config.json": f'"{table}"'})
    other = measure("open(json.loads((HERE / 'config.json').read_text())).read()").copied()
    assert other.refusal() is None
    table.write_text("2")
    assert other.stale() == "t.json has changed"
    table.unlink()
    assert other.refusal() is None


def test_a_link_that_the_subject_resolves_is_bound(measure, write, tmp_path):
    write({"work/v1/t.json": "1", "work/v2/t.json": "2"})
    (link := tmp_path / "work/current").symlink_to("v1")
    measured = measure("(HERE / 'current/t.json').resolve().read_text()")
    assert (measured.stale(), measured.copied().refusal()) == (None, None)
    link.unlink()
    link.symlink_to("v2")
    assert measured.stale() == "current/t.json has changed"


@pytest.mark.parametrize(
    ("body", "new"),
    [
        ("list(HERE.glob('*.yaml'))", "work/a.yaml"),
        ("list((HERE / 'extra').glob('*.json'))", "work/extra/a.json"),
        ("import glob; glob.glob(f'{HERE}/tables/*/t.json')", "work/tables/v2/t.json"),
        ("list((HERE / 'tables').rglob('*.json'))", "work/tables/v2/t.json"),
        ("(max((HERE / 'tables').iterdir()) / 't.json').read_text()", "work/tables/v2/t.json"),
        ("os.listdir(HERE / 'empty')", "work/empty/a"),
        ("(HERE / 'extra').is_dir()", "work/extra/a.json"),
        ("[p.read_text() for p in (HERE.parent / 'shared').iterdir()]", "shared/b.json"),
    ],
)
def test_a_new_file_that_the_subject_would_pick_up_is_stale(measure, write, tmp_path, body, new):
    write({"work/tables/v1/t.json": "1", "shared/a.json": "1"})
    (tmp_path / "work/empty").mkdir()
    measured = measure(body)
    write({"work/run.log": "", "work/out/receipt.json": ""})
    assert (measured.stale(), measured.copied("empty").refusal()) == (None, None)
    write({new: "2"})
    assert "is new" in measured.stale()


def test_the_guard_looks_for_a_missing_file_where_the_trainer_would(measure, write, tmp_path, monkeypatch):
    body = "os.path.exists('local.json'), Path(os.environ['TABLES'], 'h200.json').exists()"
    measured = measure(body, TABLES=str(tmp_path / "there"))
    monkeypatch.setenv("TABLES", str(tmp_path / "here"))
    assert measured.refusal() is None
    write({"project/local.json": ""})
    assert (measured.stale(), measured.refusal()) == (None, "./local.json is new, and the subject looks for it")
    write({"here/h200.json": ""})
    assert measured.refusal() == "$TABLES/h200.json is new, and the subject looks for it"


@pytest.mark.skipif(shutil.which("cc") is None or sys.platform != "linux", reason="needs cc on Linux")
def test_a_file_that_native_code_could_not_open_is_bound_as_missing(measure, write, tmp_path):
    write({"k.c": '#include <stdio.h>\nint f(const char *path) { return !fopen(path, "r"); }', "work/log": ""})
    subprocess.run(["cc", "-shared", "-fPIC", tmp_path / "k.c", "-o", tmp_path / "work/k.so"], check=True)
    measured = measure("ctypes.CDLL(HERE / 'k.so').f(bytes(HERE / 'tuned.bin'))")
    assert measured.stale() is None
    write({"work/tuned.bin": ""})
    assert measured.stale() == "tuned.bin is new, and the subject looks for it"


def test_what_cannot_be_bound_is_named(measure, write, tmp_path):
    write({"work/large.py": "", "work/logs/a.txt": "", "hooks/sitecustomize.py": ""})
    body = """if False: import large
(HERE / '.cache/tuned.json').exists(), os.listdir(HERE / 'logs')
(HERE / 'made.bin').write_text(''), list(HERE.glob('*.bin'))"""
    measured = measure(body, path=[tmp_path / "hooks"])
    reasons = (LeftOut.NOT_IMPORTED, LeftOut.PROBED, LeftOut.LISTED, LeftOut.START_UP)
    assert list(map(measured.unbound, reasons)) == [("large",), ("tuned.json",), ("logs", "work"), ("sitecustomize",)]
    assert measured.unbound(LeftOut.UNSEEN)
    assert measured.copied("made.bin", "logs").refusal() is None


MINE = """\
from helper import Base, scale

class Mine(Base):
    @staticmethod
    def combine(rows):
        return scale(rows)
"""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Mine.dispatch", lambda self: 2),
        ("Mine.combine", staticmethod(lambda rows: 2)),
        ("Mine.chunk", 3),
        ("scale", lambda rows: 2),
    ],
)
def test_a_patch_over_what_is_inherited_decorated_or_imported_is_refused(project, write, monkeypatch, name, value):
    helper = "def scale(rows): ...\nclass Base:\n    chunk = 1\n    def dispatch(self): ...\n"
    write({"project/mine.py": MINE, "project/helper.py": helper})
    monkeypatch.syspath_prepend(project.folder)
    monkeypatch.setattr("epgate.harness.provenance.loaded._written_since_start", lambda path: False)
    receipt = project.receipt()
    try:
        checkout = lambda: Checkout(project.spec, running=Running(importlib.import_module("mine").Mine))  # noqa: E731
        assert checkout().evidence("", receipt).stale is None
        monkeypatch.setattr(f"mine.{name}", value)
        assert f"({name})" in checkout().evidence("", receipt).stale
    finally:
        for module in ("mine", "helper"):
            sys.modules.pop(module, None)
