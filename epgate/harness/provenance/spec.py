"""What `--subject` names: finding it without running it, and loading it in a rank."""

import contextlib
import difflib
import functools
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from epgate.harness.errors import UsageError
from epgate.harness.provenance.places import PACKAGE, caller, find_module
from epgate.subjects.registry import BUILT_IN


@dataclass(frozen=True)
class SubjectSpec:
    given: str  # as the user typed it
    name: str  # fit for a receipt: no absolute path
    entry: str  # the class
    file: str  # its own file, absolute
    module: str  # empty for FILE.py:Class
    base: str  # what `given` is relative to

    @property
    def built_in(self) -> bool:
        return ":" not in self.name


def parse(text: str, base: Path | None = None) -> SubjectSpec:
    """Read NAME, FILE.py:Class or module:Class. Nothing is imported."""
    base = Path(base or Path.cwd()).resolve()
    where, colon, entry = BUILT_IN.get(text, text).rpartition(":")
    if not colon and not text.endswith(".py"):
        close = difflib.get_close_matches(text, BUILT_IN, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UsageError(
            f"Unknown subject {text!r}.{hint} Give FILE.py:Class, module:Class or one of: {', '.join(BUILT_IN)}."
        )
    if not colon or not _dotted(entry):
        raise UsageError(f"The subject {text!r} names no class. Write it as {where or text}:ClassName.")
    if where.endswith(".py") or not _dotted(where):
        path = base / os.path.expanduser(where)
        if not os.path.isfile(path):
            raise UsageError(f"The subject's file {where!r} does not exist (looked for {path}).")
        if not os.access(path, os.R_OK):
            raise UsageError(f"The subject's file {where!r} cannot be read.")
        path = path.resolve()
        inside = path.is_relative_to(base) and not Path.home().is_relative_to(base / path.relative_to(base).parts[0])
        shown = path.relative_to(base).as_posix() if inside else path.name
        return SubjectSpec(text, f"{shown}:{entry}", entry, str(path), "", str(base))
    found = find_module(where, [str(PACKAGE.parent)] if where.startswith("epgate.") else [str(base), *sys.path])
    if found is None:
        raise UsageError(f"The subject's module {where!r} is neither in {base} nor on Python's import path.")
    return SubjectSpec(text, text, entry, str(found), where, str(base))


def find_subject(subject: type | str, *bases: Path) -> SubjectSpec:
    """From a class that is already imported, or from a name in the first of these folders that has it."""
    if isinstance(subject, str):
        for base in bases:
            with contextlib.suppress(UsageError):
                return parse(subject, base)
        return parse(subject, *bases[:1])
    if not isinstance(subject, type):
        raise UsageError(f"Give the subject's class or its name, not a {type(subject).__name__}.")
    for name, target in BUILT_IN.items():
        if target == f"{subject.__module__}:{subject.__qualname__}":
            return parse(name)
    if not _dotted(subject.__qualname__) or (file := _file_of(subject)) is None:
        raise UsageError(f"Another process cannot import {subject.__qualname__}. Define it at the top level of a file.")
    return parse(f"{file}:{subject.__qualname__}")


def _file_of(cls: type) -> str | None:
    with contextlib.suppress(TypeError, OSError):
        return inspect.getfile(cls)
    # Loaded by path and never registered, so only its own methods know.
    methods = (inspect.unwrap(value) for value in vars(cls).values() if inspect.isfunction(value))
    return next(map(inspect.getfile, methods), None)


def load(spec: SubjectSpec) -> type:
    """Import the subject's class. This runs its code, so only a rank may call it."""
    sys.audit("epgate.load", spec.file)  # tells the tracer that the subject's doings begin
    importlib.invalidate_caches()
    if spec.module and not spec.module.startswith("epgate."):
        sys.path.insert(0, spec.base)
    module = importlib.import_module(spec.module) if spec.module else _load_file(Path(spec.file), spec.base)
    if not os.path.samefile(module.__file__ or os.devnull, spec.file):
        raise UsageError(f"The name {spec.module!r} already belongs to another module. Give FILE.py:{spec.entry}.")
    try:
        found = functools.reduce(getattr, spec.entry.split("."), module)
    except AttributeError:
        classes = [name for name, value in vars(module).items() if isinstance(value, type) and hasattr(value, "kind")]
        hint = f" It has: {', '.join(classes)}." if classes else ""
        raise UsageError(f"{Path(spec.file).name} has no class {spec.entry!r}.{hint}") from None
    if not isinstance(found, type):
        raise UsageError(f"{spec.name} is a {type(found).__name__}, not a class.")
    return found


def _dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _load_file(path: Path, base: str) -> ModuleType:
    folder, top = path.parent, path.parent
    while (top / "__init__.py").is_file() and top.name.isidentifier():
        top = top.parent
    relative = re.search(rb"^\s*from\s+\.", path.read_bytes(), re.MULTILINE) is not None
    # The file keeps its own name, so that a sibling importing it gets the same module, unless the name is taken.
    others = [entry for entry in sys.path if os.path.realpath(entry) != str(folder)]
    name = path.stem
    loaded = getattr(sys.modules.get(name), "__file__", None) == str(path)
    taken = not loaded and (name in sys.modules or name in sys.stdlib_module_names or find_module(name, others))
    sys.meta_path.insert(0, _Shield(str(folder), name if taken else None))
    sys.path[:0] = dict.fromkeys([str(folder), str(top)])
    sys.path.append(base)
    if taken or not name.isidentifier():
        name = "_subject_" + re.sub(r"\W", "_", name)
    if relative:
        parts = folder.relative_to(top).parts
        if parts and parts[0] not in sys.modules and path.stem.isidentifier():
            return importlib.import_module(".".join(parts if path.stem == "__init__" else (*parts, path.stem)))
        package = ModuleType("_subject_package")
        package.__path__ = [str(folder)]
        sys.modules[package.__name__] = package
        name = f"{package.__name__}.{name}"
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    loader = SourceFileLoader(name, str(path))
    found = ModuleSpec(name, loader, origin=str(path))
    found.has_location = True
    # Registered before it runs: dataclasses and pickle look a class's module up by name.
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


class _Shield:
    """Keeps a `queue.py` in the subject's folder from answering when torch imports `queue`."""

    def __init__(self, folder: str, taken: str | None) -> None:
        self._folder, self._taken = folder, taken

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if path is not None or not os.access(os.path.join(self._folder, name + ".py"), os.F_OK):
            return None
        if name == self._taken or (name in sys.stdlib_module_names and os.path.dirname(caller()) != self._folder):
            return PathFinder.find_spec(name, [entry for entry in sys.path if os.path.realpath(entry) != self._folder])
        return None
