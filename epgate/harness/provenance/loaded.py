"""Whether the code that this process has loaded is the code in the files that were compared with a receipt."""

import ast
import functools
import gc
import os
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import psutil

from epgate.harness.provenance import bytecode
from epgate.harness.provenance.changed_values import changes
from epgate.harness.provenance.digests import sha256_if_there
from epgate.harness.provenance.libraries import Installation
from epgate.harness.provenance.linker import replaced_objects
from epgate.harness.provenance.module_source import ModuleSource, rebound_names
from epgate.harness.provenance.patches import Patches, hidden_variables, may_be_patched, names_in_torch
from epgate.harness.provenance.places import home
from epgate.harness.provenance.settled import settled_names
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.provenance.trainer import lost_modules
from epgate.harness.provenance.values import own_attributes
from epgate.receipts.schema import Code, SourceFile

Namespace = dict[str, Any]
_START_UP = 0.02  # seconds before which no interpreter has imported anything


@dataclass(frozen=True)
class Running:
    """This process is about to use the subject, so nothing may be left unchecked."""

    subject: type | None = None
    ignored_variables: Collection[str] = ()
    ignored_patches: Collection[str] = ()


class Process:
    """What this process holds now. Each is looked at once, however many receipts there are."""

    def __init__(self, running: Running, spec: SubjectSpec, objects: Sequence[str]) -> None:
        self.running, self.spec, self.objects = running, spec, objects
        self.source = functools.cache(ModuleSource)
        self.instances = functools.cache(lambda cls: [found for found in gc.get_referrers(cls) if type(found) is cls])
        self.modules = functools.cache(_modules_of)
        self.suspects = functools.cache(lambda library: list(filter(may_be_patched, self.modules(library))))


class LoadedCode:
    """`files` are those of the bound ones that lie here, and `libraries` the copies of the bound ones."""

    def __init__(
        self, process: Process, code: Code, files: Mapping[Path, SourceFile], libraries: Sequence[Installation]
    ) -> None:
        self._process, self._code, self._libraries = process, code, libraries
        self._files = {os.path.realpath(path): file for path, file in files.items()}
        self._by_name = {file.module: file for file in code.files if file.module and file.check != "guard"}
        self._own = next(iter(files.values()))
        self._subject, self._spec, self._objects = process.running.subject, process.spec, process.objects
        self.doubts: list[str] = []

    def differences(self) -> Iterator[str]:
        yield from self._object_differences()
        loaded = list(self._namespaces())
        for namespace, file in loaded:
            if sha256_if_there(namespace["__file__"]) != file.sha256:
                yield f"this process imported {namespace.get('__name__')} from another file than {file.path}"
        loaded = [(namespace, file) for namespace, file in loaded if file.path.endswith(".py")]
        sources = {namespace["__file__"]: self._process.source(namespace["__file__"]) for namespace, _ in loaded}
        trees = [source.tree for source in sources.values()]
        rebound = rebound_names(trees)
        used = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        patches = Patches(rebound, sources.keys(), compiles="compile" in used)
        edited = sorted(filter(_written_since_start, sources))
        for namespace, file in loaded:
            source, subject = sources[namespace["__file__"]], self._subject if file is self._own else None
            found = source.differences(namespace, rebound, sources.keys(), thorough=bool(edited), subject=subject)
            for what in (*found, *patches.in_module(source.tree, namespace, subject)):
                if not self._is_ignored(namespace, what):
                    yield f"this process has loaded other code than {file.path} holds ({what})"
            if not getattr(namespace.get("__spec__"), "_initializing", False):
                yield from lost_modules(self._code, source.tree)
            cls = (subject or namespace.get(self._spec.entry)) if file is self._own else None
            for instance in self._process.instances(cls) if isinstance(cls, type) else ():
                for name in patches.in_instance(instance):
                    if not self._is_ignored(namespace, f"{self._spec.entry}.{name}"):
                        yield f"this process has patched {name} of an instance of {self._spec.entry}"
        for namespace, name in self._library_patches(patches, trees):
            if not self._is_ignored(namespace, name):
                yield f"this process has patched {namespace['__name__']}.{name}"
        yield from self._value_differences(loaded, rebound)
        if sys.flags.optimize and any(isinstance(node, ast.Assert) for tree in trees for node in ast.walk(tree)):
            self.doubts.append("Python's -O has removed the subject's `assert` statements")
        if names := ", ".join(os.path.basename(path) for path in edited):
            self.doubts.append(
                f"Written after this process began: {names}. The loaded functions and constants match, "
                "but other top-level statements cannot be compared"
            )

    def _is_ignored(self, namespace: Namespace, name: str) -> bool:
        patterns = self._process.running.ignored_patches
        return any(fnmatchcase(f"{namespace.get('__name__')}.{name}", pattern) for pattern in patterns)

    def _library_patches(self, own: Patches, trees: list[ast.Module]) -> Iterator[tuple[Namespace, str]]:
        """Anywhere in a bound library, and of torch in the functions that the subject's sources name."""
        process, variables = self._process, {variable.name for variable in self._code.variables}
        namespaces = [namespace for library in self._libraries for namespace in process.modules(library)]
        trusted = {*own.trusted, *(namespace["__file__"] for namespace in namespaces)}
        for namespace in (namespace for library in self._libraries for namespace in process.suspects(library)):
            tree = process.source(namespace["__file__"]).tree
            patches = Patches({*own.rebound, *rebound_names([tree])} - {"*"}, trusted)
            yield from ((namespace, name) for name in patches.in_module(tree, namespace))
        for namespace in namespaces:
            yield from ((namespace, name) for name in hidden_variables(namespace, variables.difference(own.rebound)))
        for dotted in sorted({name for tree in trees for name in names_in_torch(tree)}):
            module, _, name = dotted.rpartition(".")
            if own.is_foreign(getattr(sys.modules.get(module), "__dict__", {}).get(name)):
                yield {"__name__": module}, name

    def _value_differences(self, loaded: list[tuple[Namespace, SourceFile]], rebound: Collection[str]) -> Iterator[str]:
        held = [
            (values, namespace)
            for values in self._code.values
            for namespace in (
                [own_attributes(sys.modules.get(values.holder))]
                if values.in_library
                else [namespace for namespace, file in loaded if file.path == values.holder]
            )
            if str(namespace.get("__file__")).endswith(".py")
        ]
        found = [(namespace, change) for values, namespace in held for change in changes(values, namespace, rebound)]
        found = [(namespace, change) for namespace, change in found if not self._is_ignored(namespace, change.name)]
        if found and (ignored := self._process.running.ignored_variables):
            namespaces = [*(namespace for namespace, _ in loaded), *(namespace for _, namespace in held)]
            texts = {namespace["__name__"]: Path(namespace["__file__"]).read_bytes() for namespace in namespaces}
            with_them, without = settled_names(texts), settled_names(texts, ignored=ignored)
            found = [(n, c) for n, c in found if with_them[n["__name__"]][c.name] == without[n["__name__"]][c.name]]
        for namespace, change in found:
            if change.sure:
                yield f"{namespace['__name__']}.{change.name} holds another value here than when it was measured"
        if names := ", ".join(f"{namespace['__name__']}.{change.name}" for namespace, change in found):
            self.doubts.append(f"These hold other values here than when it was measured: {names}")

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
    """How what this process loaded of a library differs from its files, as when it was installed again since."""
    paths = {os.path.join(library.site, name) for name in library.files}
    objects = {os.path.realpath(path) for path in paths if ".so" in os.path.basename(path)}
    if objects & replaced_objects():
        return f"{library.name} was installed again after this process loaded it"
    for namespace in _modules_of(library):
        if bytecode.was_overtaken(namespace["__file__"]):
            return f"the cached bytecode of {namespace.get('__name__')} is out of date; delete its __pycache__"
        if _written_since_start(namespace["__file__"]):
            source = ModuleSource(namespace["__file__"])
            for what in source.differences(namespace, rebound_names([source.tree]), paths, thorough=False):
                return f"this process has loaded other code than {library.name} now holds ({what})"
    return None


def _modules_of(library: Installation) -> list[Namespace]:
    paths = {os.path.join(library.site, name) for name in library.files if name.endswith(".py")}
    namespaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    return [found for found in namespaces if isinstance(path := found.get("__file__"), str) and path in paths]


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
