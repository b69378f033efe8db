"""Runs in a rank, and notes everything that the subject uses, at the moment that it does."""

import hashlib
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from epgate.harness.provenance import interposer, sources, variables
from epgate.harness.provenance.digests import image_sha256, sha256_if_there
from epgate.harness.provenance.events import LeftOut, Mark
from epgate.harness.provenance.libraries import Installation, Installations, is_metadata
from epgate.harness.provenance.linker import Linker, replaced_objects
from epgate.harness.provenance.naming import STEERED, is_system, system_name
from epgate.harness.provenance.places import LOADERS, absolute, caller, home, site_of
from epgate.harness.provenance.variable_tracer import VariableTracer, compiling_test

_HERE = os.path.dirname(__file__)
_SPEC = os.path.join(_HERE, "spec.py")
# What the harness and torch stand on. Any other library is bound, even if something imported it before the subject.
_FOUNDATIONS = {
    *("torch", "torchgen", "functorch", "numpy", "sympy", "mpmath", "networkx", "filelock", "fsspec", "jinja2"),
    *("typing_extensions", "typing_inspection", "annotated_types", "pydantic", "pydantic_core"),
    *("psutil", "rich", "safetensors", "tqdm", "cryptography"),
}
# Every environment has its own version of these, and they compute nothing.
_PACKAGING = {"setuptools", "_distutils_hack", "pkg_resources", "packaging", "pip", "wheel"}
_NO_INPUT = re.compile(r"/(proc|sys|dev(?!/shm/))/|.*/\.git(/|$)")
_SCRATCH = re.compile(rf"{re.escape(tempfile.gettempdir())}/epgate-(host-)?[a-z0-9_]{{8}}/")
_BUILDERS = re.compile(r"(.*-)?(g?make|ninja|cmake|cc|gcc|[cg]\+\+|clang(\+\+)?|nvcc)(-[\d.]+)?")
_CLOCK_TICK_NS = 20 * 10**6  # files are stamped by a coarser clock than `time_ns`


class Tracer:
    """Make one before the subject is loaded. It stays in place for the life of the process."""

    def __init__(self) -> None:
        self._began = time.time_ns() - _CLOCK_TICK_NS
        self._folder, self._import_path = os.getcwd(), list(sys.path)
        self._seen: set[tuple[str, ...]] = set()
        self._new: list[list[str]] = []
        self._thread = threading.local()
        self._subject = ""  # its file, once it has begun to load
        self._read: set[str] = set()
        self._hashed: set[tuple[object, ...]] = set()
        self._written: set[str] = set()
        self._foundations = (_FOUNDATIONS & sys.modules.keys()) | _PACKAGING
        self._installations = Installations()
        self._libraries: dict[Installation, tuple[int, str]] = {}  # when each one's digest was taken, and that digest
        self._packages: set[str] = set()  # the top-level folders and files of those libraries
        self._named: set[str] = set()  # what import statements in bound code name, and is not bound yet
        self._imported: set[str] = set()  # every name that went through the import system
        self._module_count = 0
        self._include_folders: list[str] = []
        self._linker = Linker()
        self._preloaded = self._linker.new()
        self._interposer = interposer.Interposer()
        self._variables = VariableTracer(self._note, self._for_subject)
        self._patch_loader()
        self._patch_probes()
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def drain(self) -> list[Any]:
        """The events since the last call: see `events`."""
        with self._unobserved():
            if self._subject:
                if len(sys.modules) != self._module_count:
                    self._module_count = len(sys.modules)
                    self._adopt()
                self._objects()
                for call in self._interposer.calls():
                    self._native(call)
                self._settle_writes()
        new, self._new = self._new, []
        return new

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        """Never finds anything; it only learns who asked for what."""
        with self._unobserved():
            asker = caller()
            self._imported.add(name)
            if asker == _SPEC or asker in self._read or _top(asker) in self._packages:
                self._named.add(name)
            if asker in self._read:
                for folder in [""] if path is None else path:
                    self._note("lookup", str(folder), name.rpartition(".")[2])
            self._module_count = 0

    def _note(self, *event: str) -> None:
        if event not in self._seen:
            self._seen.add(event)
            self._new.append(list(map(str, event)))

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        """The tracer reads files too. Other threads are still watched meanwhile."""
        before, self._thread.busy = getattr(self._thread, "busy", False), True
        try:
            yield
        finally:
            self._thread.busy = before

    def _for_subject(self) -> bool:
        """Whether the subject's code, and not the harness's, is the innermost on the stack."""
        if not self._subject or getattr(self._thread, "busy", False):
            return False
        with self._unobserved():
            frame: FrameType | None = sys._getframe(1)
            in_triton = False
            while frame is not None:
                file = frame.f_code.co_filename
                where = home(file)
                if where == "local" or (where == "library" and _top(file) in self._packages):
                    if in_triton:  # torch may have imported it, but it is compiling the subject's kernels
                        self._named.add("triton")
                        self._module_count = 0
                    return True
                in_triton |= where == "library" and "/triton/" in file
                if where == "harness" and (not file.startswith(_HERE) or frame.f_code.co_name in LOADERS):
                    return file == _SPEC
                frame = frame.f_back
        return True  # a thread that the subject handed a library's function to

    def _begin(self, subject: str) -> None:
        if not self._subject:
            self._subject = subject
            self._note("began", str(self._began))
            self._variables.subject_loads()
            self._preloaded += self._linker.new()
            list(self._interposer.calls())  # so far only the harness has run
            if not self._interposer.active:
                self._note("unbound", LeftOut.NATIVE, "a C compiler on Linux")

    # Python modules

    def _patch_loader(self) -> None:
        """Every source module passes through this method, whether it is imported by name or loaded by path."""
        inherited = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = absolute(loader.path)
            with self._unobserved():
                if home(path) == "library":
                    asker = caller()
                    if asker == _SPEC or asker in self._read or _top(asker) in self._packages:
                        self._installed(path, name)
                if home(path) != "local":
                    return inherited(loader, name)
                # From the source, always: a .pyc is taken as fresh after an edit of the same size in the same second.
                source = loader.get_data(path)
                self._module(name, path, source)
            return loader.source_to_code(source, path)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]

    def _module(self, name: str, path: str, source: bytes) -> None:
        self._read.add(path)
        marks, changed = " ".join(self._how_found(name, path)), os.stat(path).st_ctime_ns
        self._note("module", path, hashlib.sha256(source).hexdigest(), name, marks, str(changed))
        package = name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]
        self._named |= sources.imports(source, package)
        self._variables.ask_all(sources.variables(source))
        self._module_count = 0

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

    def _adopt(self) -> None:
        """Bind what the subject names but someone else imported first."""
        while ready := self._named & sys.modules.keys():
            self._named -= ready
            for name in sorted(ready):
                path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
                if not isinstance(path, str) or (path := absolute(path)) in self._read:
                    continue
                if home(path) == "library":
                    self._installed(path, name)
                elif home(path) == "local" and path.endswith(".py") and os.path.isfile(path):
                    self._imported.add(name)
                    self._module(name, path, Path(path).read_bytes())
                elif home(path) == "local":
                    self._file(path, Mark.MAPPED, *self._how_found(name, path), module=name)

    # Libraries and shared objects

    def _installed(self, path: str, module: str = "", *marks: Mark) -> None:
        if zipped := re.match(r".*\.(egg|zip|whl)(?=/)", path):
            path = zipped[0] if os.path.isfile(zipped[0]) else path
        package = _top(path) or path
        if (top := os.path.basename(package).split(".")[0]) in self._foundations:
            self._note("unbound", LeftOut.HARNESS, top)
            return
        if is_metadata(path):
            return
        self._packages.add(package)
        if module.partition(".")[0] != top and not path.endswith(".egg"):
            module = ""  # an alias, or a file that was loaded by its path
        if (library := self._installations.owner(path)) is None:
            self._digest(path, (Mark.INSTALLED, *marks))
            return
        taken, digest = self._libraries.get(library, (0, ""))
        with suppress(OSError):
            if os.stat(path).st_ctime_ns >= taken:  # for the first time, or it was reinstalled since
                taken, digest = time.time_ns(), library.digest()
                self._libraries[library] = taken, digest
        # Any one module of a package tells which copy an import finds.
        first = ("package", package, library.name, digest)
        if digest and (
            Mark.MAPPED in marks or first not in self._hashed or (module and (*first, 0) not in self._hashed)
        ):
            self._hashed |= {first, (*first, 0)} if module else {first}
            given = os.path.realpath(library.site) in map(os.path.realpath, self._import_path)
            marks += (Mark.ON_PATH,) * given
            self._note("library", path, digest, library.name, library.version, module, " ".join(marks))

    def _objects(self) -> None:
        new = self._linker.new()
        if self._preloaded:
            # torch loads NCCL and its like before any subject, on the CPU too, where they do nothing.
            torch = sys.modules.get("torch")
            on_gpu = torch is not None and torch.cuda.is_initialized()
            forced = {os.path.basename(path) for path in re.split("[: ]", os.environ.get("LD_PRELOAD", ""))}
            names = {path: os.path.basename(path) for path in self._preloaded if interposer.NAME not in path}
            wanted = [path for path, name in names.items() if name in forced or (on_gpu and STEERED.match(name))]
            self._preloaded = [path for path, name in names.items() if STEERED.match(name) and path not in wanted]
            new += wanted
        replaced = replaced_objects() if new else set()
        loaded = list(sys.modules.values()) if new else []
        modules = {str(getattr(module, "__dict__", {}).get("__file__")) for module in loaded}
        for path in new:
            if path in modules and (package := _top(path)) and package not in self._packages:
                self._note("unbound", LeftOut.HARNESS, os.path.basename(package).split(".")[0])  # torch imported it
            elif os.path.realpath(path) not in replaced:
                self._file(path, Mark.MAPPED)
            elif (
                path not in self._read
                and home(path) != "stdlib"
                and not is_system(path, self._subject)
                and "/memfd:" not in path
            ):
                self._note("file", path, "", "", Mark.MAPPED)

    # Files

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if (handler := _HANDLERS.get(event)) is None:
            return
        if event == "epgate.load":
            with self._unobserved():
                self._begin(*args)
        elif self._for_subject():
            # What cannot be looked at cannot be opened either, and the subject is about to be told so.
            with self._unobserved(), suppress(OSError, ValueError):
                handler(self, *args)

    def _on_open(self, path: Any, mode: Any, flags: int) -> None:
        if isinstance(path, int):
            return
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self._written.add(absolute(os.fsdecode(path)))
        # Every import reads the index of each zip file on the import path.
        if flags & os.O_ACCMODE != os.O_WRONLY and not flags & os.O_TRUNC and not _within("_read_directory"):
            self._opened(os.fsdecode(path))

    def _on_probe(self, path: Any) -> None:
        if isinstance(path, str | bytes | os.PathLike) and (asker := caller()) and self._is_bound(asker):
            name = os.fsdecode(path)
            if not os.path.lexists(name):
                self._missing(name)
            elif asker in self._read and os.path.isfile(name) and self._is_input(absolute(name)):
                self._note("present", absolute(name))

    def _on_list(self, folder: Any) -> None:
        if not isinstance(folder, int) and not _within("_fill_cache") and _first_outside_stdlib() in self._read:
            self._note("listed", absolute(os.fsdecode(folder or ".")))

    def _on_rename(self, old: Any, new: Any, *folders: Any) -> None:
        self._written.add(absolute(os.fsdecode(new)))

    def _on_dlopen(self, name: Any) -> None:
        if name and "/" in os.fsdecode(name):
            self._file(os.fsdecode(name), Mark.MAPPED)

    def _on_import(self, name: str, file: str | None, *more: Any) -> None:
        if file and home(absolute(file)) == "local":  # only an extension module comes with its file
            self._file(file, Mark.MAPPED, *self._how_found(name, absolute(file)), module=name)

    def _on_spawn(self, program: Any, arguments: Any, folder: Any, environment: Any) -> None:
        if isinstance(environment, dict):
            self._interposer.follow(environment)
        if not (environment is None or environment is os.environ or isinstance(environment, dict)) or _is_static(
            program
        ):
            self._note("unbound", LeftOut.UNTRACED, os.path.basename(os.fsdecode(program)))
        words = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments
        self._command([word for each in words for word in sources.words(os.fsdecode(each))], os.fsdecode(folder or "."))

    def _on_fork(self) -> None:
        self._note("unbound", LeftOut.PROGRAMS, "a forked process")

    def _on_system(self, command: Any) -> None:
        self._command(os.fsdecode(command).split(), ".")

    def _on_connect(self, socket: Any, address: Any) -> None:
        self._note("unbound", LeftOut.NETWORK, "sockets")

    def _command(self, words: list[str], folder: str) -> None:
        """A compiler's command line names its sources, which is all that is known of it without the interposer."""
        pairs = list(zip(["", *words], words, strict=False))
        for before, word in pairs:
            if before == "-I" or (word.startswith("-I") and word != "-I"):
                self._include_folders.append(os.path.join(folder, word.removeprefix("-I")))
        for before, word in pairs:
            if before == "-o":
                self._written.add(absolute(os.path.join(folder, word)))
            elif word.endswith(sources.NATIVE):
                self._file(os.path.join(folder, word), Mark.PROGRAM)

    def _native(self, call: interposer.NativeCall) -> None:
        if call.kind == "e":
            asker = interposer.object_at(call.caller)
            if asker and not call.program and self._is_bound(absolute(asker)):
                self._variables.ask(call.target)
            return
        if call.program.startswith("git"):  # it reads the whole checkout to say which commit this is
            self._note("unbound", LeftOut.UNTRACED, "git")
            return
        folder, _, relative = call.target.partition("//")
        path = absolute(call.target)
        if call.kind == "w":
            self._written.add(path)
        elif not call.program:
            self._file(path, state=call.state, relative=relative if folder == self._folder else "")
        elif call.kind == "x":
            self._note("started", path)
            self._note("unbound", LeftOut.PROGRAMS, call.program)
            self._variables.ask_all(variables.BUILDING if _BUILDERS.fullmatch(call.program) else ())
            if home(path) == "local":
                self._file(path, Mark.PROGRAM, state=call.state)
        else:
            self._file(path, Mark.PROGRAM, *([Mark.DEPENDENCY] if call.kind == "s" else []), state=call.state)
            if (
                call.kind == "r"
                and call.program.endswith("make")
                and home(path) == "local"
                and not is_system(path, self._subject)
            ):
                self._variables.ask_all(sources.make_variables(path))

    def _patch_probes(self) -> None:
        """Asking whether a file exists raises no audit event."""
        compiling = compiling_test()

        def watched(probe: Callable[..., bool], name: str) -> Callable[..., bool]:
            def asking(path: Any, *more: Any, **named: Any) -> bool:
                if not compiling() and self._for_subject():
                    with self._unobserved(), suppress(OSError, ValueError):
                        self._on_probe(path)
                return probe(path, *more, **named)

            asking.__module__, asking.__qualname__ = os.path.__name__, name  # as pickle looks it up
            return asking

        for owner, name in ((os.path, "exists"), (os.path, "isfile"), (Path, "exists"), (Path, "is_file")):
            setattr(owner, name, watched(getattr(owner, name), name))

    def _is_input(self, path: str) -> bool:
        """False for the kernel's files, git's, and those in which the harness's ranks meet."""
        scratch = _SCRATCH.match(path)
        return not _NO_INPUT.match(path) and not (scratch and not self._subject.startswith(scratch[0]))

    def _is_bound(self, file: str) -> bool:
        return file in self._read or _top(file) in self._packages

    def _opened(self, name: str) -> None:
        if os.path.lexists(name):
            self._file(name, relative="" if os.path.isabs(name) or os.getcwd() != self._folder else name)
        elif self._is_bound(_first_outside_stdlib()):
            self._missing(name)

    def _missing(self, name: str) -> None:
        path = absolute(name)
        if self._is_input(path) and (home(path) == "local" or _top(path) in self._packages):
            self._note("missing", path)

    def _file(self, name: str, *marks: Mark, module: str = "", state: tuple[int, ...] = (), relative: str = "") -> None:
        path = sources.source_of(absolute(name))
        where = home(path)
        if not self._is_input(path) or where in ("harness", "stdlib") or interposer.NAME in path:
            return
        if where == "library":
            # Sources are read for tracebacks, and by other interpreters. An import is seen by the loader.
            if not path.endswith((".py", ".pyc")) and os.path.isfile(path):
                self._installed(path, module, *marks)
        elif is_system(path, self._subject) and not (Mark.MAPPED in marks and STEERED.match(os.path.basename(path))):
            self._note("unbound", LeftOut.SYSTEM, os.path.basename(path) if Mark.MAPPED in marks else system_name(path))
        else:
            self._digest(path, marks, module, state if path == absolute(name) else (), relative)

    def _digest(
        self, path: str, marks: tuple[Mark, ...], module: str = "", state: tuple[int, ...] = (), relative: str = ""
    ) -> None:
        """`state` is the file's size and time of change when native code opened it, a moment ago."""
        try:
            status = os.stat(path)
        except OSError:
            if state and state[1] < self._began:
                self._note("file", path, "")
            return
        now = status.st_size, status.st_ctime_ns
        if not os.path.isfile(path) or (key := (path, marks, module, state, now, relative)) in self._hashed:
            return
        self._hashed.add(key)
        if (digest := sha256_if_there(path)) is None:
            return
        first = path not in self._read
        self._read.add(path)
        image = (Mark.MAPPED in marks and image_sha256(path)) or ""
        digest = digest if state in ((), now) else ""
        self._note("file", path, digest, module, " ".join(marks), str((state or now)[1]), image, relative)
        if first and path.endswith(sources.NATIVE):  # a build that is up to date reads no header
            source = sources.content(path)
            self._variables.ask_all(sources.variables(source))
            for header in sources.headers(path, source, self._include_folders):
                if absolute(header) not in self._read and home(absolute(header)) == "local":
                    self._file(header, Mark.PROGRAM)

    def _settle_writes(self) -> None:
        """A file that was opened for writing and left as it was is still an input."""
        for path in list(self._written):
            with suppress(OSError):
                if os.stat(path).st_ctime_ns < self._began:
                    continue
            self._written.discard(path)
            if self._is_input(path):
                self._note("made", path)


_HANDLERS: dict[str, Callable[..., None]] = {
    "epgate.load": Tracer._begin,
    "open": Tracer._on_open,
    "os.listdir": Tracer._on_list,
    "os.scandir": Tracer._on_list,
    "os.rename": Tracer._on_rename,
    "os.link": Tracer._on_rename,
    "ctypes.dlopen": Tracer._on_dlopen,
    "import": Tracer._on_import,
    "subprocess.Popen": Tracer._on_spawn,
    "os.fork": Tracer._on_fork,
    "os.system": Tracer._on_system,
    "socket.connect": Tracer._on_connect,
}


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_HERE):
            yield frame
        frame = frame.f_back


def _within(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in zip(_frames(), range(2), strict=False))


def _first_outside_stdlib() -> str:
    return next((file for frame in _frames() if home(file := frame.f_code.co_filename) != "stdlib"), "")


def _is_static(program: Any) -> bool:
    """Nothing can be preloaded into a program that names no dynamic linker."""
    with open(shutil.which(os.fsdecode(program)) or os.devnull, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"\x7fELF") and b"/ld-" not in start


def _is_editable(name: str) -> bool:
    finders = (finder for finder in sys.meta_path if "editable" in getattr(finder, "__module__", "").lower())
    return any(finder.find_spec(name.partition(".")[0], None) for finder in finders)


def _top(path: str) -> str | None:
    site = site_of(path) if home(path) == "library" else None
    return site and os.path.join(site, path[len(site) + 1 :].split(os.sep)[0])
