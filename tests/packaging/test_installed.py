"""epgate from a wheel and from a git URL, outside the checkout. Only its dependencies are borrowed."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

REPOSITORY = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
PROJECT = {
    "pyproject.toml": '[tool.epgate]\nsubject = "moe.py:Mine"\nworld = 2\ngate = "delivery"\nrouting = "skewed"',
    "policy.toml": 'trust = ".epgate/local.key.pub"\n[[require]]\nsubject = "moe.py:Mine"\nworld = 2\n'
    'gates = "delivery"\nrouting = "skewed"',
    "moe.py": "import gates, tests\nfrom harness.base import Base\nclass Mine(Base): ...",
    "gates.py": "",
    "harness/__init__.py": "",
    "harness/base.py": "from epgate.subjects.transports.all_to_all import AllToAll as Base",
    "tests/__init__.py": "",
    "tests/test_moe.py": "import epgate\nfrom moe import Mine\ntest_moe = epgate.gate_tests(Mine)",
}


def call(*command, cwd=None):
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "PYTEST_", "GIT_", "EPGATE_"))
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    return done.returncode, done.stdout + done.stderr


def succeed(*command, cwd=None):
    code, text = call(*command, cwd=cwd)
    assert code == 0, text
    return text


def files_of(folder):
    paths = (path for path in (folder / "epgate").rglob("*") if path.parent.name != "__pycache__")
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built as pip builds from a git URL, so that a file that git ignores would be missed."""
    if shutil.which("git") is None:
        pytest.skip("git is not installed")
    clone, built = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("wheel")
    for name in ("epgate", "tests"):
        shutil.copytree(REPOSITORY / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "run_gates.py", ".gitignore"):
        shutil.copy(REPOSITORY / name, clone)
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "core.hooksPath=none"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "first"]):
        succeed(*git, *words, cwd=clone)
    succeed(*PIP, "wheel", *OFFLINE, "--wheel-dir", built, f"git+{clone.as_uri()}")
    return next(built.glob("*.whl"))


@pytest.fixture(scope="module")
def scripts(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    succeed(*PIP, "--python", folder / "bin/python", "install", *OFFLINE, wheel)
    # A folder named in a .pth file has its own .pth files passed over, so the editable install stays out.
    next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text("\n".join(site.getsitepackages()))
    found = succeed(folder / "bin/python", "-c", "import epgate; print(epgate.__file__)", cwd=folder)
    assert Path(found.strip()).is_relative_to(folder)
    return folder / "bin"


def test_the_wheel_holds_every_file_of_the_package_and_claims_no_other_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == files_of(REPOSITORY)
    assert {".cc", ".cu", ".cuh", ".h", ".html", ".json", ".typed"} <= {Path(name).suffix for name in packed}


@pytest.mark.parametrize("words", [["--help"], ["run", "--help"], ["--version"]])
def test_help_answers_without_torch(scripts, tmp_path, words):
    text = succeed(scripts / "python", "-X", "importtime", scripts / "epgate", *words, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in text.splitlines()}
    assert ("epgate.harness.cli" in imported, "torch" in imported) == (True, False)


def test_a_project_with_its_own_harness_and_tests_is_measured_and_admitted(scripts, tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    def verify(receipts, python=scripts / "python", cwd=tmp_path):
        return call(
            python, "-m", "epgate", "verify", tmp_path / receipts, "--policy", tmp_path / "policy.toml", cwd=cwd
        )

    succeed(scripts / "epgate", "--out", "by-command", cwd=tmp_path)
    assert "1 passed" in succeed(scripts / "python", "-m", "pytest", "--epgate-out", "by-pytest", cwd=tmp_path)
    # The checkout has the same gates and the same built-in transport, elsewhere.
    verdicts = [verify("by-command"), verify("by-pytest"), verify("by-command", sys.executable, REPOSITORY)]
    assert [code for code, _ in verdicts] == [0, 0, 0], verdicts
    (tmp_path / "harness/base.py").write_text(PROJECT["harness/base.py"] + "\nSCALE = 2")
    for receipts in ("by-command", "by-pytest"):
        code, text = verify(receipts)
        assert (code, "harness/base.py has changed" in text) == (3, True)
