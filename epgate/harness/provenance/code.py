"""Turns what the ranks saw into the part of a receipt that says which code was measured."""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from epgate.harness.provenance import libraries
from epgate.harness.provenance.places import PACKAGE, find_module, module_files, sha256_if_there, sha256_of
from epgate.harness.provenance.spec import SubjectSpec
from epgate.receipts.schema import Code, Git, Place, SourceFile

# Where compilers keep what they generate. The sources are bound, not these.
_CACHE = re.compile(r"\.cache|\.triton|\.deep_ep|\.nv|torch_extensions|torchinductor_.*|tvm-ffi|__pycache__")
_TEMPORARY = re.compile(r"tmp[a-z0-9_]{8}(\.\w+)?")
_STARTED = time.time()


class CodeChanged(RuntimeError):
    """The subject's code was edited while it was being measured, so no one version of it was."""


def bind(spec: SubjectSpec, seen: Iterable[Any]) -> Code:
    """`seen` is everything that the ranks' tracers drained, in any order."""
    events = sorted({tuple(event) for event in seen})
    made = {event[1] for event in events if event[0] == "made"} - {spec.file}
    layout = _Layout(spec)
    files: dict[str, SourceFile] = {}
    for kind, path, digest, *name in (event for event in events if event[0] in ("module", "file")):
        place = layout.place(path, *name)
        if path in made or layout.generated(path) or (kind == "file" and place.origin == "path"):
            continue
        if digest != sha256_if_there(path):
            raise CodeChanged(f"{place.path} changed while {spec.name} was being measured")
        module = name[0] if name and path != spec.file else None
        files[path] = SourceFile(origin=place.origin, path=place.path, sha256=digest, module=module)
    own = layout.place(spec.file)
    if (own_digest := sha256_if_there(spec.file)) is None:
        raise CodeChanged(f"{own.path} was removed while {spec.name} was being measured")
    first = SourceFile(origin=own.origin, path=own.path, sha256=own_digest)

    lookups = set()
    bound = {*files, spec.file}
    for _, folder, name in (event for event in events if event[0] == "lookup"):
        stem = Path(folder or (spec.base if spec.module else layout.folder), name)
        place = layout.place(str(stem))
        if place.origin == "subject" and all(str(file) in bound for file in module_files(stem)[:1]):
            lookups.add(place)
    asked = {event[2] for event in events if event[:2] == ("lookup", "")} - sys.stdlib_module_names
    asked -= {event[3] for event in events if event[0] == "module"}
    return Code(
        files=(first, *sorted(set(files.values()) - {first}, key=lambda file: (file.origin, file.path))),
        libraries=tuple(libraries.owners([event[1] for event in events if event[0] == "library"])),
        entry=spec.entry,
        lookups=tuple(sorted(lookups, key=lambda place: place.path)),
        absent=tuple(sorted(name for name in asked if not find_module(name, sys.path))),
    )


def suite_digest() -> str:
    """The version of the gates and oracles."""
    sources = [path for part in ("gates", "oracles") for path in (PACKAGE / part).rglob("*.py")]
    return libraries.digest_of({path.relative_to(PACKAGE).as_posix(): sha256_of(path) for path in sources})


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


def _is_new(path: Path) -> bool:
    """Whether it was written since this process began."""
    try:
        return path.stat().st_mtime >= _STARTED
    except OSError:
        return True


class _Layout:
    """Names files so that the names hold in another checkout."""

    def __init__(self, spec: SubjectSpec) -> None:
        self.folder = Path(spec.file).parent
        self._ours = self.folder.is_relative_to(PACKAGE)
        self._entries = [Path(entry).resolve() for entry in sys.path]
        repository = next((p for p in (self.folder, *self.folder.parents) if (p / ".git").exists()), self.folder)
        self._project = [self.folder, repository]
        if self.folder.is_relative_to(spec.base) and not self._too_wide(Path(spec.base)):
            self._project.append(Path(spec.base))
        if spec.module:
            self._project.append(Path(spec.file).parents[spec.module.count(".")])

    def place(self, file: str, module: str = "") -> Place:
        path = Path(file)
        if path.resolve().is_relative_to(PACKAGE):
            return Place(origin="epgate", path=path.resolve().relative_to(PACKAGE).as_posix())
        parts = path.parts[-(module.count(".") + 1 + path.name.startswith("__init__.")) :]
        on_path = bool(module) and any(entry.joinpath(*parts) == path for entry in self._entries)
        near = not on_path and not self._too_wide(Path(os.path.commonpath([path, self.folder])))
        if not self._ours and (near or any(path.is_relative_to(top) for top in self._project)):
            return Place(origin="subject", path=Path(os.path.relpath(path, self.folder)).as_posix())
        return Place(origin="path", path="/".join(parts).lstrip("/"))

    def generated(self, file: str) -> bool:
        """Whether it lies in a compiler's cache or a temporary folder that does not also hold the subject."""
        path = Path(file)
        if any(path.parent == entry for entry in (self.folder, *self._entries)):
            return False
        shared = Path(os.path.commonpath([path, self.folder]))
        temporary = Path(tempfile.gettempdir())
        if path.is_relative_to(temporary) and temporary.is_relative_to(shared):
            top = temporary / path.relative_to(temporary).parts[0]
            if (
                _TEMPORARY.fullmatch(top.name)
                and _is_new(path)
                and not any(entry.is_relative_to(top) for entry in self._entries)
            ):
                return True
        below = [parent for parent in path.parents if parent != shared and parent.is_relative_to(shared)]
        return any(_CACHE.fullmatch(p.name) and not any(e.is_relative_to(p) for e in self._entries) for p in below)

    @staticmethod
    def _too_wide(folder: Path) -> bool:
        """A path from here would hold a user's name, or depend on where the checkout is."""
        return len(folder.parts) <= 2 or folder in Path.home().parents
