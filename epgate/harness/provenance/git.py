"""The commit that a subject was measured at. It is recorded, and decides nothing."""

import subprocess
from pathlib import Path

from epgate.harness.provenance.spec import SubjectSpec
from epgate.receipts.schema import Git


def git_state(spec: SubjectSpec) -> Git | None:
    """Of the repository that holds the subject's file. Dirty: a tracked file differs, or that file is untracked."""
    folder = Path(spec.file).parent
    commit = _git(folder, "rev-parse", "HEAD")
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    if commit is None or changes is None:
        return None
    # Untracked sources count, but not the receipts and reports that a run itself leaves.
    sources = _git(folder, "ls-files", "--others", "--exclude-standard", "--", ":/*.py", ":/*.cu", ":/*.cc", ":/*.cpp")
    return Git(commit=commit, dirty=bool(changes or sources))


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()
