"""What makes a traced subject stale, and what must not. The ranks here are plain processes without torch."""

import importlib
import os
import py_compile
import shutil
import subprocess
import sys
import zipfile

import pytest

from epgate.harness.provenance import digests, naming
from epgate.harness.provenance.code import CodeChanged
from epgate.harness.provenance.events import LeftOut
from epgate.harness.provenance.libraries import tree_digest

needs_cc = pytest.mark.skipif(shutil.which("cc") is None or sys.platform != "linux", reason="needs cc on Linux")
READS_IN_C = """#include <stdio.h>
#include <stdlib.h>
int f(const char *path, const char *name) { return fgetc(fopen(path, "r")) + !!getenv(name); }"""


def compile_(source, target):
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", target], input=source.encode(), check=True)


def install(write, site, name, files, tag="cp311-cp311-linux_x86_64"):
    info = f"{site}/{name}-1.0.dist-info"
    write({f"{site}/{file}": text for file, text in files.items()} | {f"{info}/WHEEL": f"Tag: {tag}\n"})
    write({f"{info}/METADATA": f"Name: {name}\nVersion: 1.0\n", f"{info}/RECORD": "".join(f"{f},,\n" for f in files)})


@needs_cc
def test_what_native_code_opens_and_asks_for_is_bound(measure, write, tmp_path, monkeypatch):
    write({"work/table.bin": "1"})
    compile_(READS_IN_C, tmp_path / "work/k.so")
    measured = measure("ctypes.CDLL(HERE / 'k.so').f(bytes(HERE / 'table.bin'), b'K_FAST')")
    assert measured.refusal() is None
    monkeypatch.setenv("K_FAST", "1")
    assert (measured.stale(), measured.refusal(["K_*"])) == (None, None)
    assert measured.refusal() == "the variable K_FAST was unset, and is '1' here"
    write({"work/table.bin": "2"})
    assert measured.stale() == "table.bin has changed"


@needs_cc
def test_a_file_that_changes_after_native_code_read_it_voids_the_run(measure, write, tmp_path):
    write({"work/table.bin": "1"})
    compile_(READS_IN_C, tmp_path / "work/k.so")
    with pytest.raises(CodeChanged, match=r"table\.bin"):
        measure("ctypes.CDLL(HERE / 'k.so').f(bytes(HERE / 'table.bin'), b'X')\nos.truncate(HERE / 'table.bin', 0)")


@needs_cc
def test_a_program_is_followed_even_with_an_environment_of_its_own(measure, write):
    write({"work/table.bin": "1"})
    measured = measure("subprocess.run(['cksum', HERE / 'table.bin'], env={}, stdout=-3, check=True)")
    assert ([file.path for file in measured.code.files], measured.unbound(LeftOut.PROGRAMS)) == (
        ["s.py", "table.bin"],
        ("cksum",),
    )


def test_without_the_interposer_the_receipt_says_what_it_could_not_see(measure):
    assert measure("pass", preload=False).unbound(LeftOut.NATIVE) == ("a C compiler on Linux",)


@pytest.mark.parametrize(
    ("body", "edit", "why"),
    [
        ("(HERE / 'h200.json').exists()", lambda work: (work / "h200.json").touch(), "h200.json is new"),
        ("try: open(HERE / 'h200.json')\nexcept OSError: pass", lambda work: (work / "h200.json").touch(), "is new"),
        ("os.path.exists(HERE / 'a.json')", lambda work: (work / "a.json").unlink(), "a.json is gone"),
        ("[p.read_text() for p in HERE.glob('*.json')]", lambda work: (work / "b.json").touch(), "b.json is new"),
        ("open(HERE / 'a.json', 'r+').read()", lambda work: (work / "a.json").write_text("2"), "has changed"),
        ("(p := HERE / 'a.json').write_text(p.read_text())", lambda work: (work / "a.json").write_text("2"), "changed"),
        ("open(HERE / 'link').read()", lambda work: (work / "to_b").rename(work / "link"), "link has changed"),
        (
            "from concurrent.futures import ThreadPoolExecutor as P\nP().submit((HERE / 'a.json').read_text).result()",
            lambda work: (work / "a.json").write_text("2"),
            "a.json has changed",
        ),
    ],
)
def test_every_way_to_depend_on_a_file(measure, write, tmp_path, body, edit, why):
    write({"work/a.json": "1", "work/b.txt": "2"})
    (tmp_path / "work/link").symlink_to("a.json")
    (tmp_path / "work/to_b").symlink_to("b.txt")
    measured = measure(body)
    write({"work/run.log": ""})
    assert measured.stale() is None
    edit(measured.folder)
    assert why in measured.stale()


def test_a_cache_that_a_run_wrote_is_named_and_need_not_travel(measure):
    body = "tuned = HERE / 'tuned.json'\ntuned.exists() or tuned.write_text(str(os.getpid()))\ntuned.read_text()"
    for _ in ("cold", "warm"):
        measured = measure(body)
        assert ([file.path for file in measured.code.files], measured.unbound(LeftOut.WRITTEN)) == (
            ["s.py"],
            ("tuned.json",),
        )
    assert measured.copied("tuned.json").refusal() is None


def test_a_compilers_cache_is_named_and_not_bound(measure, write, tmp_path):
    write({"jit/abc/kernel.json": "{}"})
    measured = measure(
        "Path(os.environ['TRITON_CACHE_DIR'], 'abc/kernel.json').read_text()", TRITON_CACHE_DIR=str(tmp_path / "jit")
    )
    assert (len(measured.code.files), measured.unbound(LeftOut.COMPILED)) == (1, ("jit",))


def test_the_guard_follows_a_variable_to_the_file_that_it_names_here(measure, write, tmp_path, monkeypatch):
    write({"there/t.json": "1", "here/t.json": "1", "wrong/t.json": "2"})
    measured = measure("Path(os.environ['TABLES'], 't.json').read_text()", TABLES=str(tmp_path / "there"))
    shutil.rmtree(tmp_path / "there")
    assert measured.evidence().unchecked == ("t.json is not here, so it was not checked here",)
    assert measured.refusal() == "t.json is gone"
    for folder, refusal in (("here", None), ("wrong", "t.json has changed")):
        monkeypatch.setenv("TABLES", str(tmp_path / folder))
        assert measured.refusal() == refusal
    assert tmp_path.name not in measured.code.model_dump_json()


def test_the_guard_follows_a_relative_path_from_its_own_working_directory(measure, write, tmp_path, monkeypatch):
    write({"work/t.json": "1", "elsewhere/work/t.json": "2"})
    measured = measure("open('work/t.json').read()")
    monkeypatch.chdir(tmp_path)
    assert measured.refusal() is None
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert (measured.stale(), measured.refusal()) == (None, "t.json has changed")


@pytest.mark.parametrize(
    ("body", "then", "now", "refused"),
    [
        ("pass", {}, {"NCCL_ALGO": "Tree"}, True),
        ("pass", {"NVSHMEM_QP_DEPTH": "1024"}, {"NVSHMEM_QP_DEPTH": "2048"}, True),
        ("pass", {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}, {}, True),
        (
            "pass",
            {"NCCL_ALGO": "Ring", "NCCL_DEBUG": "INFO"},
            {"NCCL_ALGO": "Ring", "NCCL_SOCKET_IFNAME": "ib0"},
            False,
        ),
        ("name = 'K_FAST'; name in os.environ", {}, {"K_FAST": ""}, True),
        ("os.path.expandvars('$K_FAST')", {}, {"K_FAST": "1"}, True),
        ("if False: os.getenv('K_FAST')", {}, {"K_FAST": "1"}, True),
        ("os.environ.copy().get('K_FAST')", {}, {"K_FAST": "1"}, True),
        ("[k for k in os.environ if k.startswith('K_')]", {}, {"K_FAST": "1"}, True),
        ("os.getenv('TUNING_KEY')", {"TUNING_KEY": "h100"}, {"TUNING_KEY": "h200"}, True),
        ("dict(os.environ), list(os.environ.items()), {**os.environ}", {"JOB": "1"}, {"JOB": "2"}, False),
        ("os.environ.setdefault('K_FAST', '0')", {}, {"K_FAST": "0"}, False),
        ("os.environ.setdefault('K_FAST', '0')", {}, {"K_FAST": "1"}, True),
        ("os.environ['NVSHMEM_IB_ENABLE_IBGDA'] = '1'", {}, {"NVSHMEM_IB_ENABLE_IBGDA": "1"}, False),
        ("os.environ['LOCAL_RANK'], os.getenv('SLURM_JOB_ID')", {"LOCAL_RANK": "0"}, {"SLURM_JOB_ID": "7"}, False),
    ],
)
def test_the_guard_compares_the_variables_that_steer_the_subject(measure, monkeypatch, body, then, now, refused):
    measured = measure(body, **then)
    for name, value in now.items():
        monkeypatch.setenv(name, value)
    assert (measured.stale(), "the variable" in (measured.refusal() or "")) == (None, refused)


def test_no_secret_and_no_free_text_is_recorded(measure):
    values = {"DB_PASSWORD": "hunter2", "HUB_TOKEN": "t" * 20, "LICENCE": "alice-42", "PROXY": "http://a:b@localhost"}
    measured = measure("\n".join(f"os.environ[{name!r}]" for name in values), **values)
    assert measured.unbound(LeftOut.SECRET) == ("DB_PASSWORD", "HUB_TOKEN", "PROXY")
    assert not [value for value in values.values() if value in measured.code.model_dump_json()]


def test_a_table_that_is_added_to_an_installed_package_is_noticed(measure, write, tmp_path, monkeypatch):
    code = "import os\ndef tuned(name):\n    return os.path.exists(p := f'{__path__[0]}/{name}') and open(p).read()"
    install(write, "site-packages", "serving", {"serving/__init__.py": code})
    write({"site-packages/serving/h100.json": "1"})
    monkeypatch.syspath_prepend(site := tmp_path / "site-packages")
    measured = measure("serving.tuned('h100.json'), serving.tuned('h200.json')", "import serving", path=[site])
    assert measured.stale() is None
    write({"site-packages/serving/h200.json": "1"})
    assert "serving/h200.json is new" in measured.stale()
    write({"site-packages/serving/h100.json": "2"})
    assert measured.stale() == "serving/h100.json has changed"


@pytest.mark.parametrize("form", ["egg-info", "zipped egg"])
def test_what_setup_py_installed_has_a_version_and_a_digest(measure, write, tmp_path, monkeypatch, form):
    entry = tmp_path / ("site-packages" if form == "egg-info" else "site-packages/old_ep-1.2-py3.11.egg")

    def put(runtime):
        info = "old_ep-1.2-py3.11.egg-info" if form == "egg-info" else "EGG-INFO"
        files = {f"{info}/PKG-INFO": "Name: old-ep\nVersion: 1.2\n", f"{info}/top_level.txt": "old_ep\nold_ep_cpp\n"}
        files |= {"old_ep/__init__.py": "import old_ep_cpp", "old_ep_cpp.py": runtime}
        if form == "egg-info":
            return write({entry / name: text for name, text in files.items()})
        entry.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(entry, "w") as egg:
            return [egg.writestr(name, text) for name, text in files.items()]

    put("A = 1")
    monkeypatch.syspath_prepend(entry)
    measured = measure("pass", "import old_ep", path=[entry])
    assert ([library.build[:2] for library in measured.code.libraries], measured.refusal()) == (
        [("old-ep", "1.2")],
        None,
    )
    put("A = 2")
    assert measured.stale() == "the files of old-ep 1.2 differ here"


def test_a_library_is_judged_by_its_bytes_and_not_by_where_it_lies(measure, write, tmp_path, monkeypatch):
    install(write, "site-packages", "fast", {"fast/__init__.py": "A = 1"})
    measured = measure("pass", "import fast", path=[tmp_path / "site-packages"])
    install(write, "target", "fast", {"fast/__init__.py": "A = 1"})
    write({"dev/fast/__init__.py": "A = 1"})
    for entry in ("target", "dev"):
        monkeypatch.syspath_prepend(tmp_path / entry)
        assert measured.refusal() is None
    write({"work/fast.py": "A = 2"})
    assert measured.stale() is not None


def test_a_library_that_the_project_carries_is_checked_in_each_checkout(measure, write):
    install(write, "work/deps", "fast", {"fast/__init__.py": "A = 1"})
    measured = measure("pass", "sys.path.insert(0, str(HERE / 'deps'))\nimport fast").copied()
    assert (measured.refusal(), measured.evidence().unchecked) == (None, ())
    write({measured.folder / "deps/fast/__init__.py": "A = 2"})
    assert measured.stale() == "the files of fast 1.0 differ here"


def test_a_verifier_with_another_python_does_not_take_its_own_wheel_for_a_change(measure, write, tmp_path, monkeypatch):
    install(write, "site-packages", "fast", {"fast/__init__.py": "A = 1"})
    monkeypatch.syspath_prepend(site := tmp_path / "site-packages")
    measured = measure("pass", "import fast", path=[site])
    for tag, stale in (("cp312-cp312-linux_x86_64", False), ("cp311-cp311-manylinux_2_28_x86_64", True)):
        install(write, "site-packages", "fast", {"fast/__init__.py": "A = 2"}, tag)
        assert (bool(measured.stale()), bool(measured.refusal())) == (stale, True)


@needs_cc
def test_a_preloaded_library_is_bound_though_it_is_on_no_import_path(measure, write, tmp_path):
    install(write, "carried", "vendor_nccl", {"vendor/lib/libnccl.so.2": ""})
    compile_("int version;", path := tmp_path / "carried/vendor/lib/libnccl.so.2")
    measured = measure("pass", LD_PRELOAD=str(path))
    assert [(library.name, library.objects) for library in measured.code.libraries] == [("vendor_nccl", (path.name,))]
    assert (measured.stale(), measured.refusal()) == (None, "vendor_nccl 1.0 is not installed here")


def test_another_import_path_is_judged_for_a_module_of_the_project(measure, write, tmp_path, monkeypatch):
    write(
        {
            "work/src/ops.py": "A = 1",
            "work/vendored/pinned.py": "A = 1",
            "dev/ops.py": "A = 2",
            "dev2/pinned.py": "A = 2",
        }
    )
    top = "sys.path.insert(0, str(HERE / 'vendored'))\nimport ops, pinned"
    measured = measure("pass", top, path=[tmp_path / "work/src"])
    monkeypatch.syspath_prepend(tmp_path / "dev2")
    assert measured.stale() is None  # the subject puts its own copy first
    monkeypatch.syspath_prepend(tmp_path / "dev")
    assert measured.stale() == "ops would be imported from another copy than src/ops.py"
    assert measured.evidence(root=tmp_path / "work").stale is None


@pytest.mark.parametrize("folder", ["/var/lib/jenkins/job", "/usr/lib/trainer/moe", "/usr/src/app", "/run/media/disk"])
def test_a_project_among_the_systems_folders_is_no_part_of_the_system(folder):
    assert [naming.is_system(path, f"{folder}/s.py") for path in (f"{folder}/t.json", "/usr/lib/libm.so")] == [
        False,
        True,
    ]


def test_a_kept_digest_does_not_outlive_an_edit_that_keeps_size_and_date(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", -(10**9))
    (big := tmp_path / "big.so").write_bytes(b"1" * (5 << 20))
    first, before = digests.sha256_if_there(big), big.stat()
    assert digests.remembered("file", [big], lambda: "computed again") == first
    while big.stat().st_ctime_ns == before.st_ctime_ns:
        big.write_bytes(b"2" * (5 << 20))
    os.utime(big, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first != digests.sha256_if_there(big) == digests.sha256_of(big)


def test_a_file_that_was_only_just_written_gets_no_kept_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 10**15)
    (big := tmp_path / "big.so").write_bytes(b"1" * (5 << 20))
    digests.sha256_if_there(big)
    assert digests.remembered("file", [big], lambda: "computed again") == "computed again"


@pytest.mark.parametrize("mode", ["TIMESTAMP", "UNCHECKED_HASH"])
def test_a_librarys_old_bytecode_is_neither_measured_nor_admitted(measure, write, tmp_path, monkeypatch, mode):
    install(write, "site-packages", "fast", {"fast.py": "A = abs(1)"})
    monkeypatch.syspath_prepend(site := tmp_path / "site-packages")
    os.utime(source := site / "fast.py", (9.1, 9.1))
    cached = py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode[mode])
    source.write_text("A = abs(2)")
    for path, date in ((cached, 9.2), (source, 9.3)):
        os.utime(path, (date, date))
    measured = measure("assert fast.A == 2", "import fast", path=[site])
    monkeypatch.setattr("epgate.harness.provenance.loaded._written_since_start", lambda path: False)
    try:
        assert importlib.import_module("fast").A == 1
        assert "the cached bytecode of fast is out of date" in measured.refusal()
        os.unlink(cached)
        assert (importlib.reload(sys.modules["fast"]).A, measured.refusal()) == (2, None)
    finally:
        del sys.modules["fast"]


def test_bytecode_that_another_rank_is_writing_is_no_part_of_a_library(write, tmp_path):
    write({"fast/__init__.py": ""})
    before = tree_digest(tmp_path / "fast")
    write({"fast/__pycache__/__init__.cpython-311.pyc.139872": ""})
    assert tree_digest(tmp_path / "fast") == before
