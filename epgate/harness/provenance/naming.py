"""Names a file so that the name holds in another checkout and on another node, and finds it again by that name."""

import functools
import glob
import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from epgate.harness.provenance.events import Mark, Use
from epgate.harness.provenance.places import PACKAGE, site_of
from epgate.harness.provenance.privacy import scrub
from epgate.harness.provenance.spec import SubjectSpec
from epgate.receipts.schema import Place

# The libraries that move and multiply an MoE's tensors. They are bound wherever they come from.
STEERED = re.compile(r"(lib)?(nccl|nvshmem|cublas)")

NCCL_SETTINGS = ("/etc/nccl.conf", "~/.nccl.conf")  # they set its variables

# No normal path holds either of these.
PATTERN = "//"  # in a listing's path, it parts the folder from a pattern
WAY = "?/"  # it begins a place that a trainer finds from its own working directory or variables

_SYSTEM = re.compile(
    r"/(s?bin|lib\w*|proc|sys|dev|usr/(s?bin|lib\w*|include|share|x86_64[\w-]*|aarch64[\w-]*))/"
    r"|/(run|var/(run|lib|cache))/(nvidia[\w-]*|systemd|udev|nscd|sss|dbus|dpkg|rpm|ldconfig|fontconfig|secrets)/"
    r"|/(usr/local|opt)/(cuda|nvidia|rocm)[\w.-]*/|/usr/local/s?bin/|.*/(libcuda\.so|libnvidia-|pyvenv\.cfg$)"
    r"|/etc/([^/]+$|(ssl|pki|alternatives|fonts|libibverbs\.d|libnl[\w-]*|ld\.so\.conf\.d|nvidia[\w-]*)/)"
)
_PYTHON = tuple(
    os.path.join(prefix, folder) + os.sep
    for prefix in {sys.prefix, sys.base_prefix} - {"/usr/local"}
    for folder in ("bin", "lib", *(("include", "share", "ssl") if prefix == sys.base_prefix else ()))
) + tuple(f"/usr/local/{folder}/python" for folder in ("include", "lib"))
# Compilers that name what they cache after its sources, which are bound.
_KEYED_CACHE = re.compile(
    r"\.triton|\.deep_ep|\.deep_gemm|\.nv|\.?ccache|torchinductor_.*|cutlass_python_cache|__pycache__"
)
_KEYED_CACHE_VARIABLE = re.compile(
    r"(TRITON|TORCHINDUCTOR|EP_JIT|DG_JIT|CUTE_DSL)_CACHE_DIR|CUDA_CACHE_PATH|CCACHE_DIR"
)
_CACHE = re.compile(r"\.(\w+[-_])?cache|torch_extensions")
_CACHE_OUTSIDE = re.compile(rf"{_CACHE.pattern}|(\w+[-_])?cache|tvm-ffi")  # in a project, these may hold sources
_CACHE_VARIABLE = re.compile(r"\w*CACHE(_DIR|_PATH|_ROOT|_HOME)?|TORCH_EXTENSIONS_DIR|TORCH_HOME|HF_HOME")
_TEMPORARY = re.compile(r"tmp[a-z0-9_]{8}(\.\w+)?")
_NO_ANCHOR = ("HOME", "PWD", "OLDPWD", "PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "TMPDIR", "TMP", "TEMP")


def is_system(path: str, subject: str) -> bool:
    """`subject` is the subject's own file. A project may be deployed among the system's folders, as /usr/lib/app."""
    if _is_system(subject) and site_of(subject) is None:
        return _is_system(path) and not Path(path).is_relative_to(Path(*Path(subject).parent.parts[:4]))
    return _is_system(path)


def _is_system(path: str) -> bool:
    if path in NCCL_SETTINGS:
        return False
    return (bool(_SYSTEM.match(path)) and not path.startswith("/dev/shm/")) or path.startswith(_PYTHON)


def system_name(path: str) -> str:
    """The part of the system that holds this file."""
    return (
        "Python's prefix"
        if path.startswith(_PYTHON)
        else "/".join(Path(path).parts[1 : 3 if path.startswith("/usr/") else 2])
    )


def conceal(path: Path) -> str:
    """An absolute path with each folder's name replaced by a digest, which `reveal` matches against what is there."""
    return "/".join([*map(_blur, path.parts[1:-1]), path.name])


def reveal(concealed: str) -> Path | None:
    *folders, name = concealed.split("/")
    path = Path("/")
    for folder in folders:
        if (found := _entry(path, folder)) is None:
            return None
        path /= found
    return path / name


def matching(folder: Path, pattern: str) -> list[str]:
    """Less hidden files and bytecode, which differ between checkouts."""
    names = glob.glob(pattern, root_dir=folder, recursive=True)
    return sorted(name for name in names if "__pycache__" not in name)


def fixed_place(path: Path) -> Place:
    """A name that means the same file from every checkout."""
    if Path.home() in path.parents and len(Path.home().parts) > 1:
        return Place(origin="home", path=path.relative_to(Path.home()).as_posix())
    return Place(origin="machine", path=conceal(path))


def _entry(folder: Path, blurred: str) -> str | None:
    try:
        return next((name for name in os.listdir(folder) if _blur(name) == blurred), None)
    except OSError:
        return None


@functools.lru_cache(maxsize=1 << 16)
def _blur(name: str) -> str:
    return "#" + hashlib.sha256(os.fsencode(name)).hexdigest()[:10]


class FileNaming:
    """Where files lie in relation to one subject. `locations` holds the variables that it took paths from."""

    def __init__(self, spec: SubjectSpec, locations: Mapping[str, str]) -> None:
        self.folder = Path(spec.file).parent
        self._built_in = self.folder.is_relative_to(PACKAGE)
        self._entries = [Path(entry).resolve() for entry in sys.path]
        self._locations = {name: Path(path) for name, path in locations.items() if name not in _NO_ANCHOR}
        caches = {name: Path(path) for name, path in {**os.environ, **locations}.items() if os.path.isabs(path)}
        self._keyed = [path for name, path in caches.items() if _KEYED_CACHE_VARIABLE.fullmatch(name)]
        self._caches = [path for name, path in caches.items() if _CACHE_VARIABLE.fullmatch(name)]
        repository = next((p for p in (self.folder, *self.folder.parents) if (p / ".git").exists()), self.folder)
        self._project = [self.folder, repository]
        if self.folder.is_relative_to(spec.base) and not _too_wide(Path(spec.base)):
            self._project.append(Path(spec.base))
        if spec.module:
            self._project.append(Path(spec.file).parents[spec.module.count(".")])

    def in_project(self, path: Path) -> bool:
        return not self._built_in and any(path.is_relative_to(top) for top in self._project)

    def place(self, use: Use) -> Place:
        path = Path(use.path)
        if path.resolve().is_relative_to(PACKAGE):
            return Place(origin="epgate", path=path.resolve().relative_to(PACKAGE).as_posix())
        if use.has(Mark.INSTALLED) and (site := site_of(use.path)):
            return Place(origin="site", path=path.relative_to(site).as_posix())
        if not self.in_project(path):
            parts = path.parts[-(use.module.count(".") + 1 + path.name.startswith("__init__.")) :]
            if use.module and (use.has(Mark.ON_PATH) or any(e.joinpath(*parts) == path for e in self._entries)):
                return Place(origin="path", path="/".join(parts).lstrip("/"))
            if not self._near(path):
                return fixed_place(path)
        return Place(origin="subject", path=Path(os.path.relpath(path, self.folder)).as_posix())

    def reached_by(self, use: Use, place: Place) -> str | None:
        """How the subject came to the file, where that may lead to another one elsewhere."""
        path = Path(use.path)
        if use.relative and scrub(use.relative) == use.relative:
            return f"./{os.path.normpath(use.relative)}"
        # A variable that names the checkout, or a folder above it, is not how the subject found its own files.
        if name := self._anchor(path):
            return os.path.normpath(f"${name}/{path.relative_to(self._locations[name])}")
        return conceal(path) if place.origin == "subject" and not self.in_project(path) else None

    def way(self, path: Path, relative: str) -> Place | None:
        """Where a trainer would look in its stead, if that depends on its working directory or on a variable."""
        way = self.reached_by(Use("file", str(path), "", relative=relative), fixed_place(path))
        return Place(origin="subject", path=WAY + way) if way else None

    def keyed_cache(self, path: Path) -> str | None:
        """The name of the compiler's cache that holds it, if one does."""
        if (folder := self._under(path, _KEYED_CACHE, self._keyed)) is None:
            return None
        return "torchinductor" if folder.name.startswith("torchinductor") else folder.name  # less the user's name

    def in_cache(self, path: Path) -> bool:
        return self._under(path, _CACHE if self.in_project(path) else _CACHE_OUTSIDE, self._caches) is not None

    def is_temporary(self, path: Path) -> bool:
        """Whether it lies loose among temporary files, or in a folder that `tempfile` named and that holds no code."""
        temporary = Path(tempfile.gettempdir())
        if path.parent in (temporary, Path("/dev/shm")) and path.parent != self.folder:
            return True
        if not path.is_relative_to(temporary) or path == temporary:
            return False
        top = temporary / path.relative_to(temporary).parts[0]
        holds_code = any(entry.is_relative_to(top) for entry in (self.folder, *self._entries))
        return bool(_TEMPORARY.fullmatch(top.name)) and not holds_code

    def _anchor(self, path: Path) -> str | None:
        names = [
            n for n, top in self._locations.items() if path.is_relative_to(top) and not self.folder.is_relative_to(top)
        ]
        return max(names, key=lambda name: len(self._locations[name].parts), default=None)

    def _near(self, path: Path) -> bool:
        """Beside the project, so most likely reached by a path from it."""
        shared = Path(os.path.commonpath([path, self.folder]))
        hidden = path.parent == Path.home() and path.name.startswith(".")
        in_home = hidden or (path.is_relative_to(Path.home()) and self.in_cache(path))
        return not (self._built_in or in_home or _too_wide(shared) or self._anchor(path))

    def _under(self, path: Path, pattern: re.Pattern[str], named: list[Path]) -> Path | None:
        folders = (folder for folder in path.parents if folder in named or pattern.fullmatch(folder.name))
        return next((f for f in folders if not any(e.is_relative_to(f) for e in (self.folder, *self._entries))), None)


def _too_wide(folder: Path) -> bool:
    """A path from here would hold a user's name, or depend on where the checkout is."""
    return len(folder.parts) <= 2 or folder in Path.home().parents
