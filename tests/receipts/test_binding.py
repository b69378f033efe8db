"""Which code a receipt binds. Each subject is loaded in a process of its own, as in a run."""

import os
import py_compile
import shutil
import subprocess
import sys
import tempfile

import pytest

from epgate.harness.errors import UsageError
from epgate.harness.provenance.code import CodeChanged, bind
from epgate.harness.provenance.git import git_state
from epgate.harness.provenance.libraries import Installations
from epgate.harness.provenance.spec import parse


def subject(body, top=""):
    return f"{top}\nclass S:\n    def work(self):\n" + "".join(f"        {line}\n" for line in body.split("\n"))


def paths(spec, seen):
    return [file.path for file in bind(spec, seen).files]


def test_what_was_really_used_is_bound_however_it_was_loaded(write, trace):
    body = """import lazy, runpy, importlib.util as u, pathlib, sys, traceback
here = pathlib.Path(__file__).parent
found = u.spec_from_file_location("x", here / "by_path.py"); found.loader.exec_module(u.module_from_spec(found))
runpy.run_path(str(here / "ran.py")); exec((here / "executed.py").read_text()); (here / "k.cu").read_text()
(here / "generated.py").write_text("A = 1"); import generated
(here / "notes.txt").read_text(); traceback.format_stack()
sys.path.insert(0, str(here.parent)); import common.util
if False: import unused"""
    empty = ["lazy.py", "by_path.py", "ran.py", "executed.py", "inc/k.cuh", "deep.py", "../common/util.py"]
    write({f"k/{name}": "" for name in [*empty, "unused.py", "notes.txt"]})
    write({"k/s.py": subject(body, "import eager"), "k/eager.py": "import deep", "k/k.cu": '#include "inc/k.cuh"'})
    _, seen, spec = trace("k/s.py:S")
    assert paths(spec, seen) == ["s.py", *sorted([*empty, "eager.py", "k.cu", "notes.txt"])]
    assert bind(spec, seen).libraries == ()


def test_a_stale_pyc_never_runs_and_an_edit_during_the_run_is_noticed(write, trace, tmp_path):
    write({"s.py": subject("return helper.A", "import helper"), "helper.py": "A = 1"})
    helper = tmp_path / "helper.py"
    py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = helper.stat()
    helper.write_text("A = 2")
    os.utime(helper, ns=(before.st_atime_ns, before.st_mtime_ns))
    value, seen, spec = trace("s.py:S")
    assert value == 2
    with pytest.raises(CodeChanged, match=r"helper\.py"):
        bind(spec, [*seen, ["module", str(helper), "0" * 64, "helper"]])
    helper.write_text("A = 3")
    with pytest.raises(CodeChanged, match=r"helper\.py"):
        bind(spec, seen)
    assert paths(spec, []) == ["s.py"]


@pytest.mark.parametrize("name", ["queue", "json", "tests", "epgate", "my-kernel.v2"])
def test_any_file_name_and_dataclasses_work(write, trace, name):
    top = "from __future__ import annotations\nimport dataclasses, queue\n@dataclasses.dataclass\nclass D:\n    a: int"
    write({f"{name}.py": subject("import mailbox\nreturn queue.Queue().qsize() + D(4).a", top), "email.py": "1 / 0"})
    value, seen, spec = trace(f"{name}.py:S")
    assert (value, paths(spec, seen)) == (4, [f"{name}.py"])


@pytest.mark.parametrize("text", ["pkg/sub/s.py:S", "pkg.sub.s:S"])
def test_a_file_in_a_package_binds_alike_by_path_and_by_module(write, trace, text):
    write({"pkg/__init__.py": "", "pkg/sub/__init__.py": "", "pkg/up.py": "A = 5"})
    write({"pkg/sub/s.py": subject("return up.A", "from .. import up")})
    value, seen, spec = trace(text)
    assert (value, paths(spec, seen)) == (5, ["s.py", "../__init__.py", "../up.py", "__init__.py"])


def test_an_import_that_found_nothing_is_remembered(write, trace):
    write({"s.py": subject("return 0", "try:\n    import fast_path\nexcept ImportError:\n    pass")})
    _, seen, spec = trace("s.py:S")
    code = bind(spec, seen)
    assert ([place.path for place in code.lookups], code.absent) == (["fast_path"], ("fast_path",))


@pytest.mark.skipif(shutil.which("cc") is None or sys.platform != "linux", reason="needs a C compiler on Linux")
def test_a_shared_object_is_bound_and_left_to_the_guard_if_a_run_built_it(write, trace, tmp_path):
    build = "subprocess.run(['cc', '-shared', '-fPIC', '-I', f'{d}/inc', '-o', f'{d}/k.so', f'{d}/k.c'], check=True)"
    top, call = "import ctypes, os, subprocess\nd = os.path.dirname(__file__)", "return ctypes.CDLL(f'{d}/k.so').f()"
    write({"k.c": "#include <k.h>\nint f(void) { return N; }", "inc/k.h": "#define N 7"})
    write({"builds.py": subject(f"{build}\n{call}", top), "loads.py": subject(call, top)})
    built = {"inc/k.h": "always", "k.c": "always", "k.so": "guard"}
    for name, bound in (("builds.py", built), ("loads.py", built), ("loads.py", {"k.so": "always"})):
        if bound is not built:  # a fresh build would now be another, so this one must travel with the code
            write({"inc/k.h": "#define N 8"})
        value, seen, spec = trace(f"{name}:S")
        assert (value, {file.path: file.check for file in bind(spec, seen).files[1:]}) == (7, bound)


def test_an_installed_library_binds_by_version_and_bytes(write, trace, tmp_path, monkeypatch):
    site = tmp_path / "target"
    write({"s.py": subject("import fastmoe"), "target/fastmoe/__init__.py": "import inner", "target/inner.py": ""})
    write({"target/fastmoe/core.bin": "1"})
    for name, files in (("fastmoe", ["fastmoe/__init__.py", "fastmoe/core.bin"]), ("inner", ["inner.py"])):
        write({f"target/{name}-1.2.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.2\n"})
        write({f"target/{name}-1.2.dist-info/RECORD": "".join(f"{file},,\n" for file in files)})
    monkeypatch.syspath_prepend(site)
    _, seen, spec = trace("s.py:S", [site])
    code = bind(spec, seen)
    assert [(library.name, library.version) for library in code.libraries] == [("fastmoe", "1.2"), ("inner", "1.2")]
    assert (len(code.files), Installations().named("fastmoe", "1.2").sha256) == (1, code.libraries[0].sha256)
    write({"target/fastmoe/core.bin": "2"})
    assert Installations().named("fastmoe", "1.2").sha256 != code.libraries[0].sha256


def test_a_module_from_elsewhere_on_the_import_path_is_named_by_that_path(write, trace, tmp_path, monkeypatch):
    write({"project/s.py": subject("import shared.ops"), "elsewhere/shared/ops.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    _, seen, _ = trace("project/s.py:S", [tmp_path / "elsewhere"])
    file = bind(parse("s.py:S", tmp_path / "project"), seen).files[1]
    assert (file.origin, file.path) == ("path", "shared/ops.py")


def test_a_module_in_a_temporary_folder_is_bound_unless_it_appeared_during_the_run(write, trace):
    with tempfile.TemporaryDirectory() as folder:
        open(f"{folder}/old.py", "w").close()
        body = f"import os; os.mknod('{folder}/generated.py'); import old, generated"  # which no tracer sees made
        write({"s.py": subject(body, f"import sys; sys.path.append({folder!r})")})
        _, seen, spec = trace("s.py:S")
        assert [os.path.basename(path) for path in paths(spec, seen)] == ["s.py", "old.py"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("all-to-al", "Did you mean"), ("s.py", "no class"), ("s.py:", "no class"), ("gone.py:S", "does not exist")],
)
def test_a_bad_subject_is_bad_usage(write, tmp_path, text, message):
    write({"s.py": ""})
    with pytest.raises(UsageError, match=message):
        parse(text, tmp_path)


def test_a_name_holds_no_absolute_path(write, tmp_path):
    write({"a/s.py": "", "b/other.py": ""})
    assert [parse(f"{tmp_path}/a/s.py:S", base).name for base in (tmp_path, tmp_path / "b")] == ["a/s.py:S", "s.py:S"]


@pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
def test_the_commit_and_whether_the_tree_was_dirty(write, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    write({"s.py": ""})
    spec = parse("s.py:S", tmp_path)
    git = ["git", "-C", tmp_path, "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "core.hooksPath=none"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "first"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    write({"receipts/r.json": "{}"})
    assert (len(git_state(spec).commit), git_state(spec).dirty) == (40, False)
    write({"new.py": ""})
    assert git_state(spec).dirty
