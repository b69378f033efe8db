"""The suite's digest covers all the code that decides a verdict."""

import ast
import shutil

import pytest

from epgate.harness.provenance import suite
from epgate.harness.provenance.places import PACKAGE
from epgate.receipts.schema import worst

DECIDING = ("gates/", "oracles/", "harness/run/", "harness/ranks/")
# What that code may import from outside the suite. None of it says whether a case passed.
MAY_IMPORT = (
    *("__init__.py", "harness/errors.py", "harness/provenance/", "harness/views/", "harness/admission/runtime.py"),
    *("receipts/", "subjects/registry.py"),
    "harness/admission/receipt_files.py",  # a resumed run leaves out what earlier receipts hold, and signs none of it
    "subjects/lifetime.py",  # the subjects' own code, which their receipts bind
)


def imported_by(name):
    for node in ast.walk(ast.parse((PACKAGE / name).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for module in (f"{parent}{alias.name}".split(".") for alias in node.names):
                stems = ("/".join(module[1:cut]) for cut in range(len(module), 1, -1) if module[0] == "epgate")
                yield from [f"{stem}.py" for stem in stems if (PACKAGE / f"{stem}.py").exists()][:1]


def test_it_holds_the_deciding_packages_and_all_that_they_stand_on():
    files = set(suite.suite_files())
    deciding = {path.relative_to(PACKAGE).as_posix() for part in DECIDING for path in (PACKAGE / part).rglob("*.py")}
    assert deciding | {worst.__module__.removeprefix("epgate.").replace(".", "/") + ".py"} <= files
    imports = {(name, other) for name in files for other in imported_by(name)}
    assert {"subjects/protocols.py", "subjects/declaration.py"} <= {other for _, other in imports} & files
    assert [pair for pair in imports if pair[1] not in files and not pair[1].startswith(MAY_IMPORT)] == []


@pytest.mark.parametrize(
    ("name", "covered"),
    [("harness/ranks/process.py", True), ("harness/new/thing.py", True), ("subjects/registry.py", False)],
)
def test_an_edit_changes_it_unless_the_file_is_known_to_decide_nothing(tmp_path, monkeypatch, name, covered):
    before = suite.suite_digest()
    copy = shutil.copytree(PACKAGE, tmp_path / "epgate", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(suite, "PACKAGE", copy)
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_text("# edited\n")
    assert (suite.suite_digest() != before) == covered
