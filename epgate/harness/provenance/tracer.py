"""Runs in a rank, and notes every piece of code that the subject brings in."""

import ast
import ctypes
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from epgate.harness.provenance.places import caller, home, site_of

NATIVE = (".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".inl", ".ptx", ".cubin", ".fatbin", ".so")
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


class Tracer:
    """Make one before the subject is loaded. It stays in place for the life of the process.

    Each event is a list of strings:
    `module PATH SHA256 NAME`, `file PATH SHA256` (read or linked, not imported), `made PATH` (written before it was
    read, so a build product), `library PATH` (one file of it), `lookup FOLDER NAME` (FOLDER is empty at top level).
    """

    def __init__(self) -> None:
        self._seen: set[tuple[str, ...]] = set()
        self._new: list[list[str]] = []
        self._read: set[str] = set()
        # torch may have imported triton already, but it compiles the subject's kernels.
        self._ours = {name.partition(".")[0] for name in sys.modules} - {"triton"}
        self._libraries: set[str] = set()  # top-level folders or files of the libraries bound so far
        self._named: set[str] = set()  # what import statements in bound code name, and is not bound yet
        self._module_count = 0
        self._include_folders: list[str] = []
        self._busy = False
        self._linker = _Linker()
        self._linker.new()
        self._patch_loader()
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def drain(self) -> list[Any]:
        """What has been seen since the last call."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._adopt()
        for path in self._linker.new():
            self._file(path)
        new, self._new = self._new, []
        return new

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        """Never finds anything; it only learns who asked for what."""
        asker = caller()
        if asker in self._read or asker.endswith(os.path.join("binding", "spec.py")):
            self._named.add(name)
            if asker in self._read:
                for folder in [""] if path is None else path:
                    self._note("lookup", str(folder), name.rpartition(".")[2])
        elif _top(asker) in self._libraries:
            self._named.add(name)
        self._module_count = 0

    def _note(self, *event: str) -> None:
        if event not in self._seen:
            self._seen.add(event)
            self._new.append(list(event))

    def _patch_loader(self) -> None:
        """Every source module passes through this method, whether it is imported by name or loaded by path."""
        inherited = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = os.path.abspath(loader.path)
            if home(path) != "local":
                asker = caller() if home(path) == "library" else ""
                if asker in self._read or asker.endswith("spec.py") or _top(asker) in self._libraries:
                    self._library(name, path)
                return inherited(loader, name)
            # From the source, always: a .pyc is taken as fresh after an edit of the same size in the same second.
            self._busy = True
            try:
                source = loader.get_data(path)
            finally:
                self._busy = False
            self._module(name, path, source)
            return loader.source_to_code(source, path)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def _module(self, name: str, path: str, source: bytes) -> None:
        self._read.add(path)
        self._note("module", path, hashlib.sha256(source).hexdigest(), name)
        package = name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]
        self._named |= _imports(source, package)
        self._module_count = 0

    def _library(self, name: str, path: str) -> None:
        if name.partition(".")[0] not in self._ours and (top := _top(path)) not in self._libraries:
            self._libraries.add(top or path)
            self._note("library", path)

    def _adopt(self) -> None:
        """Bind what the subject names but someone else imported first, and extension modules."""
        while ready := self._named & sys.modules.keys():
            self._named -= ready
            for name in ready:
                path = getattr(sys.modules[name], "__dict__", {}).get("__file__")
                if not isinstance(path, str) or (path := os.path.abspath(path)) in self._read:
                    continue
                if home(path) == "library":
                    self._library(name, path)
                elif home(path) == "local" and (source := self._bytes(path)) is not None:
                    self._module(name, path, source)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            path = args[0]
            if not self._busy and not isinstance(path, int) and (path := os.fsdecode(path)).endswith((".py", *NATIVE)):
                if args[2] & (os.O_WRONLY | os.O_RDWR):
                    self._made(path)
                elif not path.endswith(".py") or caller() in self._read:  # tracebacks read sources too
                    self._file(path)
        elif event == "subprocess.Popen":
            words = [word for arg in args[1] for word in _words(os.fsdecode(arg))]
            self._command(words, os.fsdecode(args[2] or "."))
        elif event == "os.system":
            self._command(os.fsdecode(args[0]).split(), ".")
        elif event == "os.rename" and os.fsdecode(args[1]).endswith((".py", *NATIVE)):
            self._made(os.fsdecode(args[1]))

    def _command(self, words: list[str], folder: str) -> None:
        """A compiler's command line names its sources."""
        pairs = list(zip(["", *words], words, strict=False))
        for before, word in pairs:
            if before == "-I" or (word.startswith("-I") and word != "-I"):
                self._include_folders.append(os.path.join(folder, word.removeprefix("-I")))
        for before, word in pairs:
            if word.endswith(NATIVE):
                (self._made if before == "-o" else self._file)(os.path.join(folder, word))

    def _made(self, path: str) -> None:
        if (path := os.path.abspath(path)) not in self._read:
            self._note("made", path)

    def _file(self, path: str) -> None:
        path = os.path.abspath(path)
        if home(path) != "local" or path.startswith(("/usr/lib", "/lib", "/usr/local/cuda")):
            return
        first = path not in self._read
        if (content := self._bytes(path)) is None:
            return
        self._read.add(path)
        self._note("file", path, hashlib.sha256(content).hexdigest())
        if first and not content.startswith(b"\x7fELF"):
            for header in _INCLUDE.findall(content):
                for folder in (os.path.dirname(path), *self._include_folders):
                    if os.path.abspath(found := os.path.join(folder, os.fsdecode(header))) not in self._read:
                        self._file(found)

    def _bytes(self, path: str) -> bytes | None:
        self._busy = True
        try:
            return Path(path).read_bytes() if os.path.isfile(path) else None
        except OSError:
            return None
        finally:
            self._busy = False


def _words(argument: str) -> list[str]:
    return [argument] if " " not in argument or os.path.exists(argument) else argument.split()


def _top(path: str) -> str | None:
    site = site_of(path) if home(path) == "library" else None
    return site and os.path.join(site, path[len(site) + 1 :].split(os.sep)[0])


def _imports(source: bytes, package: str) -> set[str]:
    """Every module that an import statement in this source could mean, parents included."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return set()
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            try:
                parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            except ImportError:
                continue
            names |= {f"{parent}.{alias.name}" for alias in node.names}
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


class _Object(ctypes.Structure):
    """The start of glibc's `dl_phdr_info`."""

    _fields_ = [
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("headers", ctypes.c_void_p),
        ("header_count", ctypes.c_uint16),
        ("loads", ctypes.c_ulonglong),
    ]


class _Linker:
    """Asks the dynamic linker which shared objects are loaded, which also finds those that C code opened."""

    def __init__(self) -> None:
        # PyDLL keeps the GIL: a callback that waited for it under the linker's lock could deadlock with an import.
        self._iterate = getattr(ctypes.PyDLL(None), "dl_iterate_phdr", None)
        self._callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Object), ctypes.c_size_t, ctypes.c_void_p)(
            self._visit
        )
        self._loads = self._latest = -1
        self._known: set[bytes] = set()
        self._found: set[bytes] = set()

    def new(self) -> list[str]:
        if self._iterate is not None:
            self._iterate(self._callback, None)
        self._loads = self._latest
        new, self._found = self._found - self._known, set()
        self._known |= new
        return [os.fsdecode(name) for name in sorted(new) if name]

    def _visit(self, info: Any, size: int, data: int) -> int:
        self._latest = info.contents.loads
        if self._latest == self._loads:
            return 1  # nothing was loaded since the last look
        self._found.add(info.contents.name or b"")
        return 0
