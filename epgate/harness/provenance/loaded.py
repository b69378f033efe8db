"""Whether the code that this process has loaded is the code in the files that were compared with a receipt."""

import functools
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import psutil

from epgate.harness.provenance.digests import sha256_if_there
from epgate.harness.provenance.libraries import Installation
from epgate.harness.provenance.linker import replaced_objects
from epgate.harness.provenance.module_source import ModuleSource, rebound_names
from epgate.harness.provenance.places import home
from epgate.harness.provenance.spec import SubjectSpec
from epgate.receipts.schema import SourceFile

Namespace = dict[str, Any]
_START_UP = 0.02  # seconds before which no interpreter has imported anything


class LoadedCode:
    """`files` are those of the `bound` ones that lie here. `objects` are this process's shared objects."""

    def __init__(
        self,
        files: Mapping[Path, SourceFile],
        bound: Sequence[SourceFile],
        subject: type | None,
        spec: SubjectSpec,
        objects: Sequence[str],
    ) -> None:
        self._files = {os.path.realpath(path): file for path, file in files.items()}
        self._by_name = {file.module: file for file in bound if file.module and file.check != "guard"}
        self._own = next(iter(files.values()))
        self._subject, self._spec, self._objects = subject, spec, objects
        self.doubts: list[str] = []

    def differences(self) -> Iterator[str]:
        yield from self._object_differences()
        loaded = list(self._namespaces())
        for namespace, file in loaded:
            if sha256_if_there(namespace["__file__"]) != file.sha256:
                yield f"this process imported {namespace.get('__name__')} from another file than {file.path}"
        paths = {namespace["__file__"] for namespace, file in loaded if file.path.endswith(".py")}
        sources = {path: ModuleSource(path) for path in paths}
        rebound = rebound_names(sources.values())
        edited = sorted(filter(_written_since_start, paths))
        for namespace, file in loaded:
            if source := sources.get(namespace["__file__"]):
                subject = self._subject if file is self._own else None
                if what := source.difference(namespace, rebound, paths, thorough=bool(edited), subject=subject):
                    yield f"this process has loaded other code than {file.path} holds ({what})"
        if names := ", ".join(os.path.basename(path) for path in edited):
            self.doubts.append(
                f"Written after this process began: {names}. The loaded functions and constants match, "
                "but other top-level statements cannot be compared"
            )

    def _object_differences(self) -> Iterator[str]:
        bound = [file for file in self._files.values() if ".so" in os.path.basename(file.path) and not file.module]
        for path in sorted(self._files.keys() & replaced_objects()):
            yield f"{self._files[path].path} was replaced after this process loaded it"
        for name in sorted({os.path.basename(file.path) for file in bound}):
            digests = {file.sha256 for file in bound if os.path.basename(file.path) == name}
            paths = (path for path in self._objects if os.path.basename(path) == name)
            copies = {sha256_if_there(path) for path in paths if home(path) != "library"}
            if copies and not copies & digests:
                yield f"this process loaded another {name} than the one that was measured"

    def _namespaces(self) -> Iterator[tuple[Namespace, SourceFile]]:
        """Those of the bound modules, and of earlier or unregistered imports of them that the subject still uses."""
        names = {os.path.basename(path) for path in self._files} | {
            os.path.basename(f.path) for f in self._files.values()
        }
        waiting = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        waiting += _globals_of(self._subject)
        done = set()
        while waiting:
            namespace = waiting.pop()
            if id(namespace) not in done and (file := self._file_of(namespace, names)):
                done.add(id(namespace))
                yield namespace, file
                waiting += [found for value in list(namespace.values()) for found in _globals_of(value)]

    def _file_of(self, namespace: Namespace, names: set[str]) -> SourceFile | None:
        path, name = namespace.get("__file__"), namespace.get("__name__")
        if not isinstance(path, str) or not isinstance(name, str):
            return None
        if os.path.basename(path) in names and (file := self._files.get(os.path.realpath(path))):
            return file
        spec = self._spec
        # Named by its file, the subject may still have been imported from another.
        if name == (spec.module or Path(spec.file).stem) and spec.entry.partition(".")[0] in namespace:
            return self._own if self._subject is None else None
        file = self._by_name.get(name)
        # A module that was loaded by path may share its name with any other.
        return file if file and Path(file.path).stem in (name.rpartition(".")[2], "__init__") else None


def library_difference(library: Installation) -> str | None:
    """What this process loaded of a library that has been installed again since."""
    paths = {os.path.join(library.site, name) for name in library.files}
    objects = {os.path.realpath(path) for path in paths if ".so" in os.path.basename(path)}
    if objects & replaced_objects():
        return f"{library.name} was installed again after this process loaded it"
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        path = namespace.get("__file__")
        if isinstance(path, str) and path in paths and path.endswith(".py") and _written_since_start(path):
            source = ModuleSource(path)
            if what := source.difference(namespace, rebound_names([source]), paths, thorough=False):
                return f"this process has loaded other code than {library.name} now holds ({what})"
    return None


def _globals_of(value: object) -> list[Namespace]:
    """By type alone: asking a lazy object for an attribute could import something."""
    if issubclass(type(value), ModuleType):
        return [vars(value)]
    members = [value]
    if issubclass(type(value), type):
        members = [member for base in type.mro(value) for member in vars(base).values()]  # type: ignore[arg-type]
    return [member.__globals__ for member in members if type(member) is FunctionType]


def _written_since_start(path: str) -> bool:
    return os.path.exists(path) and os.stat(path).st_ctime > _start() + _START_UP


@functools.cache
def _start() -> float:
    """A forked process has what its parent imported, so this is when the oldest one with its command line began."""
    process = psutil.Process()
    try:
        while (parent := process.parent()) and parent.cmdline() == process.cmdline():
            process = parent
    except psutil.Error:
        pass
    if sys.platform == "linux":  # where psutil knows the time of the boot only to a second
        return process.create_time() - psutil.boot_time() + time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return process.create_time()
