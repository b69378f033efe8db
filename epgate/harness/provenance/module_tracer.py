"""Runs in a rank, and notes the Python modules that the subject imports."""

import hashlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from epgate.harness.provenance import bytecode, sources
from epgate.harness.provenance.attribution import LOADER, Attribution
from epgate.harness.provenance.events import Journal, Mark
from epgate.harness.provenance.file_tracer import FileTracer
from epgate.harness.provenance.places import absolute, caller, home
from epgate.harness.provenance.variable_tracer import VariableTracer
from epgate.harness.provenance.variables import COMPILING


class ModuleTracer:
    def __init__(self, journal: Journal, who: Attribution, variables: VariableTracer, files: FileTracer) -> None:
        self._journal, self._who, self._variables, self._files = journal, who, variables, files
        self._import_path = list(sys.path)
        self._imported: set[str] = set()  # every name that went through the import system
        self._sought: set[str] = set()  # those that a library asked for, since the last `adopt`
        self._begun: set[str] = set()  # those that began to load for bound code, since then
        self._patch_loader()

    def on_lookup(self, name: str, path: Sequence[str] | None) -> None:
        asker = caller()
        self._imported.add(name)
        if asker == LOADER or self._who.is_bound(asker):
            self._who.named.add(name)
        if asker in self._who.read:
            self._who.spoken.add(name)
            for folder in [""] if path is None else path:
                self._journal.note("lookup", str(folder), name.rpartition(".")[2])
        elif path is None and self._who.is_bound(asker):
            self._sought.add(name)

    def on_import(self, name: str, file: str | None, *more: Any) -> None:
        if file and self._who.is_bound(caller()):
            self._begun.add(name)
        if file and home(absolute(file)) == "local":  # only an extension module comes with its file
            self._files.use(file, Mark.MAPPED, *self._how_found(name, absolute(file)), module=name)

    def adopt(self) -> None:
        """Bind what the subject names but someone else imported first."""
        self._variables.ask_all(COMPILING if "torch._inductor.compile_fx" in sys.modules else ())
        while self._sought:
            if (name := self._sought.pop()) not in sys.modules:
                self._journal.note("sought", name)
        while self._begun:
            if (name := self._begun.pop()) in self._imported and name not in sys.modules:
                self._journal.note("failed", name, "own" if name in self._who.spoken else "")
        while ready := {name for name in self._who.named if name in sys.modules}:
            self._who.named -= ready
            for name in sorted(ready):
                path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
                if not isinstance(path, str) or (path := absolute(path)) in self._who.read:
                    continue
                if home(path) == "library":
                    self._files.installed(path, name)
                elif home(path) == "local" and path.endswith(".py") and os.path.isfile(path):
                    if bytecode.was_overtaken(path):
                        self._journal.note("outdated", name)
                    self._imported.add(name)
                    self._module(name, path, Path(path).read_bytes())
                elif home(path) == "local":
                    self._files.use(path, Mark.MAPPED, *self._how_found(name, path), module=name)

    def _patch_loader(self) -> None:
        """Every source module passes through this method, whether it is imported by name or loaded by path."""
        inherited = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = absolute(loader.path)
            with self._who.unobserved():
                if home(path) == "library":
                    asker = caller()
                    if asker == LOADER or self._who.is_bound(asker):
                        self._files.installed(path, name)
                        self._begun.add(name)
                        if bytecode.was_overtaken(path):
                            return loader.source_to_code(loader.get_data(path), path)
                if home(path) != "local":
                    return inherited(loader, name)
                # From the source, always: a .pyc is taken as fresh after an edit of the same size in the same second.
                source = loader.get_data(path)
                self._module(name, path, source)
                self._begun.add(name)
            return loader.source_to_code(source, path)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def _module(self, name: str, path: str, source: bytes) -> None:
        self._who.read.add(path)
        marks, changed = " ".join(self._how_found(name, path)), os.stat(path).st_ctime_ns
        self._journal.note("module", path, hashlib.sha256(source).hexdigest(), name, marks, str(changed))
        package = name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]
        named = sources.imports(source, package)
        self._who.named |= named
        self._who.spoken |= named
        self._who.modules.add(name)
        self._variables.ask_all(COMPILING if b"torch.compile" in source else ())
        self._variables.ask_all(sources.variables(source))

    def _how_found(self, name: str, path: str) -> list[Mark]:
        """Whether another PYTHONPATH or another editable install could make this name mean another file."""
        depth = name.count(".") + os.path.basename(path).startswith("__init__.")
        if name not in self._imported or depth >= len(Path(path).parents) or name.startswith("_subject_"):
            return []
        entry = os.path.realpath(Path(path).parents[depth])
        entries, given = ([os.path.realpath(each) for each in some] for some in (sys.path, self._import_path))
        added_in_front = entries[: max((at for at, each in enumerate(entries) if [each] == given[:1]), default=0)]
        if entry in added_in_front:
            return []
        if entry in given or (entry not in entries and _is_editable(name)):
            return [Mark.ON_PATH]
        return [Mark.BEHIND_PATH] if entry in entries else []


def _is_editable(name: str) -> bool:
    finders = (finder for finder in sys.meta_path if "editable" in getattr(finder, "__module__", "").lower())
    return any(finder.find_spec(name.partition(".")[0], None) for finder in finders)
