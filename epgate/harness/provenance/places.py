"""Where code lives: in the standard library, in an installed library, in epgate, or in the user's project."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import FrameType
from typing import Literal

PACKAGE = Path(__file__).resolve().parents[2]
STDLIB = tuple(
    {f(sysconfig.get_path(name)) + os.sep for name in ("stdlib", "platstdlib") for f in (str, os.path.realpath)}
)
Home = Literal["stdlib", "library", "harness", "local"]

LOADERS = ("load", "_load_file")  # the functions of this package that import a subject

_SITE = re.compile(r"^(.*/(?:(?:site|dist)-packages|[^/]+\.egg))/")
# The harness reads these for every subject; they are no part of any one's code.
_CONTRACTS = ("__init__.py", "declaration.py", "protocols.py", "registry.py")
# Frames that only pass a request on.
_RELAYS = ("importlib/", "pathlib", "runpy.py", "pkgutil.py", "codecs.py")


def absolute(path: str) -> str:
    """Links are kept, since one may later point elsewhere, except where `..` makes the path depend on them."""
    folder, name = os.path.split(path)
    if ".." in folder.split(os.sep) and (real := os.path.realpath(folder)) != os.path.realpath(os.path.abspath(folder)):
        return os.path.join(real, name)
    return os.path.abspath(path)


@functools.cache
def home(path: str) -> Home:
    """Whose file this is. The built-in subjects count as local code."""
    if not os.path.isabs(path):
        return "stdlib"  # frozen or generated
    real = Path(os.path.realpath(path))
    if real.is_relative_to(PACKAGE):
        first, *rest = real.relative_to(PACKAGE).parts
        return "local" if first == "subjects" and rest and rest[0] not in _CONTRACTS else "harness"
    if site_of(path) is not None:
        return "library"
    return "stdlib" if path.startswith(STDLIB) else "local"


def site_of(path: str) -> str | None:
    """The folder that this file was installed into, if it was."""
    if match := _SITE.match(path):
        return match[1]
    # As `pip install --target` leaves it. A folder that only the dynamic linker searches is on no import path.
    folder, name = os.path.split(path)
    while name:
        if name in _installed(folder) or name.split(".")[0] in _installed(folder):
            return folder
        folder, name = os.path.split(folder)
    return None


@functools.cache
def _installed(folder: str) -> frozenset[str]:
    """The top-level names that an installer put here. The egg-info of a development checkout has no version."""
    try:
        infos = [name for name in os.listdir(folder) if re.fullmatch(r".+-\d.*\.(dist|egg)-info", name)]
        lists = [Path(folder, name, "RECORD" if name.endswith(".dist-info") else "top_level.txt") for name in infos]
        lines = [line for path in lists if path.is_file() for line in path.read_text("utf-8", "replace").split("\n")]
    except OSError:
        return frozenset()
    return frozenset(line.split(",")[0].split("/")[0] for line in lines) - {""}


def caller() -> str:
    """The file whose code asked for the import or the file that the function calling this is handling."""
    frame: FrameType | None = sys._getframe(1)
    here = os.path.dirname(__file__)
    while frame is not None:
        file = frame.f_code.co_filename
        relay = file.startswith("<frozen") or (file.startswith(STDLIB) and any(part in file for part in _RELAYS))
        if not relay and (os.path.dirname(file) != here or frame.f_code.co_name in LOADERS):
            return file
        frame = frame.f_back
    return ""


def find_module(name: str, entries: Sequence[str]) -> Path | None:
    """The file that importing `name` would run. Unlike `importlib.util.find_spec`, it imports no parent package."""
    parts = name.split(".")
    folders, file = list(entries), None
    for depth, part in enumerate(parts):
        file, portions = None, []
        for folder in folders:
            stem = Path(folder or ".").absolute() / part
            if file := next(iter(module_files(stem)), None):
                portions = [str(stem)] if file.parent == stem else []
                break
            if stem.is_dir():
                portions.append(str(stem))
        if depth == 0 and file is None:
            file, portions = _editable(part) or (None, portions)
        folders = portions
    return file.parent.resolve() / file.name if file else None


def module_files(stem: Path) -> list[Path]:
    """The files that can answer an import of `stem`, in the order that Python prefers."""
    found = []
    for folder, name in ((stem, "__init__"), (stem.parent, stem.name)):
        try:
            names = os.listdir(folder)
        except OSError:
            continue
        pattern = re.compile(re.escape(name) + r"(\.py|(\.[\w-]+)?\.(so|pyd))")
        found += [folder / n for n in sorted(filter(pattern.fullmatch, names), key=lambda n: n.endswith(".py"))]
    return found


def _editable(name: str) -> tuple[Path | None, list[str]] | None:
    """Editable installs answer through a finder of their own."""
    for finder in sys.meta_path:
        if finder is not PathFinder and "editable" in getattr(finder, "__module__", "").lower():
            spec = finder.find_spec(name, None)
            if spec is not None:
                file = Path(spec.origin) if spec.has_location and spec.origin else None
                return file, list(spec.submodule_search_locations or ())
    return None
