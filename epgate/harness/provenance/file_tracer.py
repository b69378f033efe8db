"""Runs in a rank, and notes the files that the subject reads, writes, maps and asks about."""

import glob
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from epgate.harness.provenance import interposer, sources
from epgate.harness.provenance.attribution import Attribution, first_outside_stdlib, is_within, on_gpu, package_of
from epgate.harness.provenance.digests import image_sha256, sha256_if_there
from epgate.harness.provenance.events import Journal, LeftOut, Mark
from epgate.harness.provenance.library_tracer import LibraryTracer
from epgate.harness.provenance.linker import Linker, replaced_objects
from epgate.harness.provenance.naming import NCCL_SETTINGS, STEERED, is_system, system_name
from epgate.harness.provenance.places import absolute, caller, home
from epgate.harness.provenance.variable_tracer import VariableTracer, compiling_test

_NO_INPUT = re.compile(r"/(proc|sys|dev(?!/shm/))/|.*/\.git(/|$)")
_SCRATCH = re.compile(rf"{re.escape(tempfile.gettempdir())}/epgate-(host-)?[a-z0-9_]{{8}}/")


def _is_shelf(folder: str) -> bool:
    return os.path.isdir(folder) and not os.path.exists(f"{folder}/__init__.py") and "__pycache__" not in folder


class FileTracer:
    def __init__(self, journal: Journal, who: Attribution, variables: VariableTracer) -> None:
        self._journal, self._who, self._variables = journal, who, variables
        self.working_directory = os.getcwd()
        self.include_folders: dict[str, None] = {}  # from compilers' command lines and from makefiles, in order
        self._libraries = LibraryTracer(journal, who)
        self._hashed: set[tuple[object, ...]] = set()
        self._unfound: set[str] = set()
        self._written: set[str] = set()
        self._linker = Linker()
        self._preloaded: list[str] = []
        self._patch_probes()

    def subject_loads(self) -> None:
        self._preloaded = [path for path in self._linker.new() if interposer.NAME not in path]
        self._journal.note("unbound", LeftOut.UNSEEN, "a build tool, or a listing outside Python")
        for when in ("after the guard has returned", "in an instance's data", "in torch's switches"):
            self._journal.note("unbound", LeftOut.TRAINER, when)
        for name in sys.modules.keys() & {"sitecustomize", "usercustomize"}:
            self._journal.note("unbound", LeftOut.START_UP, name)

    def use(self, name: str, *marks: Mark, module: str = "", state: tuple[int, ...] = (), relative: str = "") -> None:
        path = sources.source_of(absolute(name))
        where = home(path)
        if not self._is_input(path) or where in ("harness", "stdlib") or interposer.NAME in path:
            return
        if where == "library":
            # Sources are read for tracebacks, and by other interpreters. An import is seen by the loader.
            if not path.endswith((".py", ".pyc")) and os.path.isfile(path):
                self.installed(path, module, *marks)
        elif is_system(path, self._who.subject) and not (
            Mark.MAPPED in marks and STEERED.match(os.path.basename(path))
        ):
            self._journal.note(
                "unbound", LeftOut.SYSTEM, os.path.basename(path) if Mark.MAPPED in marks else system_name(path)
            )
        else:
            self._digest(path, marks, module, state if path == absolute(name) else (), relative)

    def installed(self, path: str, module: str = "", *marks: Mark) -> None:
        if not self._libraries.use(path, module, marks):
            self._digest(path, (Mark.INSTALLED, *marks))

    def wrote(self, name: str) -> None:
        self._written.add(absolute(name))

    def note_objects(self) -> None:
        """The shared objects that were loaded since the last call."""
        if not (new := self._linker.new() + self._preloaded_in_use()):
            return
        replaced = replaced_objects()
        modules = {str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values())}
        for path in new:
            if os.path.basename(path).startswith("libnccl.so"):
                self._note_nccl_settings()
            ours = home(path) != "stdlib" and not is_system(path, self._who.subject) and "/memfd:" not in path
            if path in modules and (package := package_of(path)) and package not in self._who.packages:
                self._journal.note(
                    "unbound", LeftOut.HARNESS, os.path.basename(package).split(".")[0]
                )  # torch imported it
            elif os.path.realpath(path) not in replaced:
                self.use(path, Mark.MAPPED)
            elif ours and path not in self._who.read:
                self._journal.note("file", path, "", "", Mark.MAPPED)

    def _note_nccl_settings(self) -> None:
        """NCCL read them before the subject was loaded."""
        for name in filter(None, [*map(os.path.expanduser, NCCL_SETTINGS), os.environ.get("NCCL_CONF_FILE")]):
            self.use(name) if os.path.isfile(name) else self.missing(name)

    def note_writes(self) -> None:
        """A file that was opened for writing and left as it was is still an input."""
        for path in list(self._written):
            with suppress(OSError):
                if os.stat(path).st_ctime_ns < self._journal.began:
                    continue
            self._written.discard(path)
            if self._is_input(path):
                self._journal.note("made", path)

    def on_open(self, path: Any, mode: Any, flags: int) -> None:
        if isinstance(path, int):
            return
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self.wrote(os.fsdecode(path))
        # Every import reads the index of each zip file on the import path.
        if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC and not is_within("_read_directory"):
            self._opened(os.fsdecode(path))

    def on_list(self, folder: Any) -> None:
        if isinstance(folder, int) or is_within("_fill_cache"):
            return
        name, asker = os.fsdecode(folder or "."), first_outside_stdlib()
        if self._who.is_bound(asker) and package_of(path := absolute(name)) in self._who.packages and _is_shelf(path):
            self._journal.note("shelf", path)
        if asker in self._who.read:
            self._asked("listed", name)
            if is_within("children"):  # of importlib.metadata, which lists every folder on the import path
                self._asked("searched", name)
        elif self._who.is_bound(asker) and home(path := absolute(name)) == "local" and path not in sys.path:
            self._journal.note("unbound", LeftOut.LISTED, os.path.basename(path))

    def on_glob(self, pattern: Any, recursive: bool, root: Any, descriptor: Any) -> None:
        pattern = os.fsdecode(pattern)
        self.on_path_glob(root or ".", pattern if recursive else pattern.replace("**", "*"))

    def on_path_rglob(self, folder: Any, pattern: Any) -> None:
        self.on_path_glob(folder, f"**/{pattern}")

    def on_path_glob(self, folder: Any, pattern: Any) -> None:
        if self._who.is_bound(first_outside_stdlib()):
            self.matched(folder, pattern)

    def matched(self, folder: Any, pattern: Any) -> None:
        """Only the pattern tells what a folder with no match yet could gain."""
        parts = Path(pattern).parts
        fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts) - 1)
        top = os.path.join(os.fsdecode(folder), *parts[:fixed])
        if parts and home(absolute(top)) == "local":
            self._asked("matched", top, "/".join(parts[fixed:]))

    def _asked(self, kind: str, name: str, *more: str) -> None:
        if self._is_input(path := absolute(name)):
            self._journal.note(kind, path, *more)
            if not os.path.isabs(name) and os.getcwd() == self.working_directory:
                self._journal.note("relative", path, name)

    def on_rename(self, old: Any, new: Any, *folders: Any) -> None:
        self.wrote(os.fsdecode(new))

    def on_dlopen(self, name: Any) -> None:
        if name and "/" in os.fsdecode(name):
            self.use(os.fsdecode(name), Mark.MAPPED)

    def _preloaded_in_use(self) -> list[str]:
        """torch loads NCCL and its like before any subject, on the CPU too, where they do nothing."""
        if not self._preloaded:
            return []
        forced = {os.path.basename(path) for path in re.split("[: ]", os.environ.get("LD_PRELOAD", ""))}
        names = {path: os.path.basename(path) for path in self._preloaded}
        used = [path for path, name in names.items() if name in forced or (on_gpu() and STEERED.match(name))]
        self._preloaded = [path for path, name in names.items() if STEERED.match(name) and path not in used]
        return used

    def _patch_probes(self) -> None:
        """Asking whether a file exists raises no audit event."""
        compiling = compiling_test()

        def watched(owner: Any, name: str, note: Callable[[Any], None]) -> Callable[..., Any]:
            probe = getattr(owner, name)

            def asking(path: Any, *more: Any, **named: Any) -> Any:
                if not compiling() and named.get("dir_fd") is None and self._who.for_subject():
                    with self._who.unobserved(), suppress(OSError, ValueError):
                        note(path)
                return probe(path, *more, **named)

            asking.__module__ = (os if owner is os else os.path).__name__  # as pickle looks it up
            asking.__qualname__ = name
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
                able |= {asking} if probe in able else set()
            return asking

        # The rest of `os.path` and `Path` end in `os.stat`.
        for owner, names in (
            (os, ("stat", "access")),
            (os.path, ("exists", "lexists", "isfile", "isdir")),
            (Path, ("exists", "is_file", "is_dir")),
        ):
            for name in names:
                setattr(owner, name, watched(owner, name, self._on_probe))
        os.readlink = watched(os, "readlink", self._on_readlink)

    def _on_readlink(self, path: Any) -> None:
        """`resolve` and `realpath` come here. The subject then opens the target, and never the link."""
        if self._who.is_bound(first_outside_stdlib()) and os.path.islink(path):
            self._asked("link", os.fsdecode(path))

    def _on_probe(self, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike) and (asker := caller()) and self._who.is_bound(asker):
            name = os.fsdecode(path)
            if is_within("resolve"):  # it looks for a loop of links, and tells the subject nothing
                return
            if not os.path.lexists(name):
                self.missing(name)
            elif asker in self._who.read and os.path.isfile(name):
                self._asked("present", name)

    def _is_input(self, path: str) -> bool:
        """False for the kernel's files, git's, and those in which the harness's ranks meet."""
        scratch = _SCRATCH.match(path)
        return not _NO_INPUT.match(path) and not (scratch and not self._who.subject.startswith(scratch[0]))

    def _opened(self, name: str) -> None:
        if os.path.lexists(name):
            self.use(name, relative="" if os.path.isabs(name) or os.getcwd() != self.working_directory else name)
        elif self._who.is_bound(first_outside_stdlib()):
            self.missing(name)

    def missing(self, name: str) -> None:
        path = absolute(name)
        if home(path) == "local" or package_of(path) in self._who.packages:
            self._asked("missing", name)

    def unfound(self, name: str, *, header: bool) -> None:
        """A compiler misses each header in every folder but one, so a missing folder stands for all below it."""
        if name in self._unfound or (suffix := os.path.splitext(name)[1]) == ".gch":
            return
        self._unfound.add(name)
        top = path = absolute(name)
        while not os.access(folder := os.path.dirname(top), os.F_OK):
            top = folder
        # No project has a file in the place of <vector>.
        if (
            (suffix or (top == path and not header))
            and self._is_input(top)
            and home(folder) == "local"
            and not is_system(top, self._who.subject)
        ):
            self._journal.note("unfound", top, "" if top == path else suffix)

    def _digest(
        self, path: str, marks: tuple[Mark, ...], module: str = "", state: tuple[int, ...] = (), relative: str = ""
    ) -> None:
        """`state` is the file's size and time of change when native code opened it, a moment ago."""
        try:
            status = os.stat(path)
        except OSError:
            if state and state[1] < self._journal.began:
                self._journal.note("file", path, "")
            return
        now = status.st_size, status.st_ctime_ns
        if not os.path.isfile(path) or (key := (path, marks, module, state, now, relative)) in self._hashed:
            return
        self._hashed.add(key)
        if (digest := sha256_if_there(path)) is None:
            return
        first = path not in self._who.read
        self._who.read.add(path)
        image = (Mark.MAPPED in marks and image_sha256(path)) or ""
        digest = digest if state in ((), now) else ""
        self._journal.note("file", path, digest, module, " ".join(marks), str((state or now)[1]), image, relative)
        if first and path.endswith(sources.NATIVE):  # a build that is up to date reads no header
            source = sources.content(path)
            self._variables.ask_all(sources.variables(source))
            for header in sources.headers(path, source, [*self.include_folders]):
                if not os.access(header, os.F_OK):
                    self.unfound(header, header=True)
                elif absolute(header) not in self._who.read and home(absolute(header)) == "local":
                    self.use(header, Mark.PROGRAM)
