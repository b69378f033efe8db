"""Changes beside the files that a subject opened. The ranks here are plain processes without torch."""

import importlib
import os
import py_compile
import shutil
import subprocess
import sys

import pytest

from epgate.harness.provenance.code import CodeChanged
from epgate.harness.provenance.digests import sha256_of
from epgate.harness.provenance.events import LeftOut
from epgate.harness.provenance.freshness import Checkout, Running
from epgate.harness.provenance.spec import parse
from epgate.harness.provenance.trainer import new_plugins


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
    assert (verify().code, "an option names" in verify().text, bool(guard())) == (0, True, named != ".")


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


def test_a_module_that_was_loaded_at_start_up_from_outdated_bytecode_voids_the_run(measure, write, tmp_path):
    write({"hooks/sitecustomize.py": "import early\n", "hooks/early.py": "SCALE = 1\n"})
    source = tmp_path / "hooks/early.py"
    cached = py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    measure("assert early.SCALE == 1", "import early", path=[tmp_path / "hooks"])

    second = source.stat().st_mtime_ns // 10**9 * 10**9
    source.write_text("SCALE = 2\n")
    os.utime(cached, ns=(second, second))
    os.utime(source, ns=(second + 10**8, second + 10**8))
    with pytest.raises(CodeChanged, match="the cached bytecode of early is out of date"):
        measure("assert early.SCALE == 1", "import early", path=[tmp_path / "hooks"])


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


NEEDS_CC = pytest.mark.skipif(shutil.which("cc") is None or sys.platform != "linux", reason="needs cc on Linux")


def test_an_option_is_followed_only_to_the_files_that_it_led_to(project, write, tmp_path):
    """Its folder ends in the same name as one of the project's, which the subject reached by itself."""
    write({"project/tables/t.json": "1", "data/tables/t.json": "2", "data/tables/u.json": "3"})
    options = {"scale": 2, "folders": [str(tmp_path / "data/tables")]}
    seen = [["file", str(path), sha256_of(path)] for path in (project.folder / "tables/t.json",)]
    seen += [["missing", str(tmp_path / "data/tables/h200.json")]]
    receipt = project.receipt(subject={"options": options}, seen=seen)
    guard = lambda: Checkout(project.spec, running=Running(), options=options).evidence("", receipt)  # noqa: E731
    assert (guard().stale, guard().doubts) == (None, ())
    write({"data/tables/h200.json": ""})
    assert "h200.json is new" in guard().stale


def test_the_guard_follows_a_relative_option_that_the_subject_made_absolute(project, write, tmp_path, monkeypatch):
    write({"project/t.json": "1", "elsewhere/t.json": "2"})
    table, options = project.folder / "t.json", {"table": "t.json"}
    receipt = project.receipt(subject={"options": options}, seen=[["file", str(table), sha256_of(table)]])
    for folder, refusal in (
        (tmp_path, None),
        (tmp_path / "elsewhere", "the copy of t.json that an option names has changed"),
    ):
        monkeypatch.chdir(folder)
        assert Checkout(project.spec, running=Running(), options=options).evidence("", receipt).stale == refusal


@pytest.mark.parametrize(
    "body",
    [
        "os.access(HERE / 'a', os.R_OK), os.path.lexists(HERE / 'b'), (HERE / 'logs').resolve()\n"
        "try: (HERE / 'c').stat()\nexcept OSError: pass",
        pytest.param("subprocess.run('test -f a; test -r b; cat c', shell=True, cwd=HERE)", marks=NEEDS_CC),
    ],
    ids=["in Python", "in a shell"],
)
def test_a_file_that_was_only_looked_for_is_bound_as_missing(measure, write, body):
    measured = measure(body)
    write({"work/logs/run.log": ""})
    assert measured.stale() is None
    for name in ("c", "b", "a"):
        write({f"work/{name}": ""})
        assert measured.stale().startswith(name)


@NEEDS_CC
@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
@pytest.mark.parametrize("state", ["cold", "up to date"])
def test_a_new_header_that_would_hide_a_measured_one_is_stale(measure, write, tmp_path, state):
    rule = "k.so: $(wildcard src/*.c)\n\tcc -Ifirst -Isecond -shared -fPIC $^ -o $@\n"
    write({"work/Makefile": rule, "work/src/k.c": "#include <k.h>\n#include <lib/l.h>\nint f(void) { return N; }"})
    write({"work/first/README": "", "work/second/k.h": "#define N 1", "work/second/lib/l.h": ""})
    if state != "cold":
        subprocess.run(["make", "-s", "-C", tmp_path / "work"], check=True)
    measured = measure("subprocess.run(['make', '-s'], cwd=HERE, check=True), ctypes.CDLL(HERE / 'k.so')")
    write({"work/first/other.h": "", "work/first/lib/notes.txt": ""})
    assert (measured.stale(), measured.copied("k.so").refusal()) == (None, None)
    for name in ("first/k.h", "first/lib/l.h", "src/more.c"):
        write({f"work/{name}": ""})
        assert f"{name} is new" in measured.stale()
        (tmp_path / "work" / name).unlink()


JIT = """\
cache = Path(os.environ['DG_JIT_CACHE_DIR'], 'kernel.0')
if not cache.exists():
    (draft := cache.with_name('draft')).mkdir(parents=True)
    (draft / 'kernel.cu').write_text('#include <cute.h>')
    subprocess.run(['cc', '-xc', '-E', f'-I{HERE}/inc', 'kernel.cu', '-o', 'kernel.cubin'], cwd=draft, check=True)
    draft.rename(cache)
(cache / 'kernel.cubin').read_bytes()"""


@NEEDS_CC
def test_a_kernel_from_a_jits_cache_binds_the_headers_that_it_was_compiled_from(measure, write, tmp_path):
    write({"work/inc/cute.h": "int one;"})
    for _ in ("cold", "warm"):
        measured = measure(JIT, DG_JIT_CACHE_DIR=str(tmp_path / "jit"))
        assert [file.path for file in measured.code.files] == ["s.py", "inc/cute.h"]
    write({"work/inc/cute.h": "int two;"})
    with pytest.raises(CodeChanged, match=r"compiled before cute\.h changed, so empty that cache"):
        measure(JIT, DG_JIT_CACHE_DIR=str(tmp_path / "jit"))


TUNED_LIBRARY = """\
import importlib.util, os
HERE = os.path.dirname(__file__)
os.path.exists(f"{HERE}/configs/E=64,H200.json"), os.listdir(f"{HERE}/nearest")
FOUND = [importlib.util.find_spec(name) for name in ("deep_gemm", "some_logger")]
"""


def test_what_a_library_looked_for_is_bound(measure, write, tmp_path, monkeypatch):
    site = tmp_path / "venv/lib/python3/site-packages"
    monkeypatch.setattr("epgate.harness.provenance.naming._PYTHON", (f"{tmp_path}/venv/lib/",))
    write({site / "serve/__init__.py": TUNED_LIBRARY, site / "serve/nearest/8.json": ""})
    write({site / "serve-1.0.dist-info/METADATA": "Name: serve\nVersion: 1.0\n"})
    write({site / "serve-1.0.dist-info/RECORD": "serve/__init__.py,,\nserve/nearest/8.json,,\n"})
    monkeypatch.syspath_prepend(site)
    measured = measure("import serve", path=[site])
    write({site / "some_logger.py": ""})
    found = measured.evidence(running=Running())
    assert (found.stale, "some_logger" in found.doubts[0]) == (None, True)
    write({site / "deep_gemm.py": ""})
    assert (measured.stale(), "without deep_gemm" in measured.refusal()) == (None, True)
    for name in ("serve/nearest/16.json", "serve/configs/E=64,H200.json"):
        write({site / name: ""})
        assert f"{name} is new" in measured.stale()


def test_torch_compile_binds_its_variables_whoever_read_them(measure, monkeypatch):
    of_a_node = ("VLLM_HOST_IP", "VLLM_DP_RANK", "OMP_PROC_BIND", "HF_HUB_OFFLINE", "NCCL_ROOT")
    measured = measure(f"'torch.compile'; [os.getenv(name) for name in {of_a_node}]")
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS", *of_a_node):
        monkeypatch.setenv(name, "1")
    assert measured.refusal() is None
    monkeypatch.setenv("TORCHINDUCTOR_EMULATE_PRECISION_CASTS", "1")
    assert "TORCHINDUCTOR_EMULATE_PRECISION_CASTS was unset" in measured.refusal()


@NEEDS_CC
def test_nccls_settings_and_plugins_are_bound(measure, project, write, tmp_path, monkeypatch):
    write({"work/k.c": "", "home/other": ""})
    subprocess.run(["cc", "-shared", "k.c", "-o", "libnccl.so.2"], cwd=tmp_path / "work", check=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    measured = measure("ctypes.CDLL(HERE / 'libnccl.so.2')")
    monkeypatch.setenv("HOME", str(tmp_path / "another"))
    assert measured.refusal() is None
    write({"another/.nccl.conf": "NCCL_ALGO=Tree"})
    assert (measured.stale(), measured.refusal()) == (None, "~/.nccl.conf is new, and the subject looks for it")
    receipt = project.receipt(setting={"backend": "nccl"})
    assert [*new_plugins(receipt, ["/opt/lib/libnccl.so.2", "/opt/lib/libnccl-net.so.1"])] == [
        "it was measured without the NCCL plugin libnccl-net, which is loaded here"
    ]


@pytest.mark.parametrize("installed", [False, True])
@pytest.mark.parametrize(
    ("then", "now", "refusal"),
    [
        ("bare", "gpu", "fast failed to import when it was measured, and is imported here"),
        ("gpu", "bare", "fast was imported when it was measured, and failed to import here"),
    ],
)
def test_an_import_that_works_on_one_node_only_is_refused(
    measure, write, tmp_path, monkeypatch, installed, then, now, refusal
):
    """As when it needs a driver. Here it needs a variable that no receipt binds."""
    site = tmp_path / ("site-packages" if installed else "work")
    write({site / "fast.py": "import os\nif os.environ['SLURM_NODE'] == 'bare':\n    raise ImportError"})
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(tmp_path / "work")
    measured = measure("pass", "try:\n    import fast\nexcept ImportError:\n    pass", path=[site], SLURM_NODE=then)
    for node, expected in ((then, None), (now, refusal)):
        monkeypatch.setenv("SLURM_NODE", node)
        try:
            importlib.import_module("s")
            assert measured.refusal() == expected
        finally:
            for module in ("s", "fast"):
                sys.modules.pop(module, None)


def test_what_can_hide_a_race_is_bound_on_a_gpu(measure, write, tmp_path):
    write({"site-packages/other-1.0.dist-info/METADATA": "Name: other\nVersion: 1.0\n"})
    body = """import importlib.metadata, types
importlib.metadata.version('other')
sys.modules['torch'] = types.SimpleNamespace(cuda=types.SimpleNamespace(is_initialized=lambda: {}))"""
    how = {"CUDA_LAUNCH_BLOCKING": "1", "path": [tmp_path / "site-packages"]}
    assert measure(body.format(False), **how).refusal() is None
    measured = measure(body.format(True), **how)
    assert measured.refusal() == "the variable CUDA_LAUNCH_BLOCKING was '1', and is unset here"
    assert measured.unbound(LeftOut.VERSIONS) == ("other",)
