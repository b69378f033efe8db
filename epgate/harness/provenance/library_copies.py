"""Compares the libraries that a receipt binds with the copies that would be imported or linked here."""

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from epgate.harness.provenance.libraries import UNVERSIONED, Installation, Installations, tree_digest
from epgate.harness.provenance.loaded import library_difference
from epgate.harness.provenance.places import absolute, find_module, home
from epgate.receipts.schema import Library


class LibraryCopies:
    """`folder` is the subject's, `entries` is the import path, and `objects` are this process's shared objects."""

    def __init__(self, folder: Path, entries: Sequence[str], objects: Sequence[str], *, running: bool) -> None:
        self._entries, self._objects, self._running = entries, objects, running
        self._folder = folder
        self._installations = Installations()
        self._named = functools.cache(self._installations.named)
        self._compare = functools.cache(self._comparison)

    def differences(self, libraries: tuple[Library, ...], unchecked: list[str]) -> Iterator[str]:
        stale, absent, _ = self._compare(libraries)
        unchecked += [f"{name} is not installed here, so it was not checked here" for name in absent]
        yield from stale
        yield from (f"{name} is not installed here" for name in absent if self._running)

    def copies(self, libraries: tuple[Library, ...]) -> list[Installation]:
        return self._compare(libraries)[2]

    def _comparison(self, libraries: tuple[Library, ...]) -> tuple[list[str], list[str], list[Installation]]:
        stale, absent, found = [], [], []
        for library in libraries:
            # A process may load two builds, as when one is preloaded over torch's own.
            builds = {other.build for other in libraries if other.name == library.name}
            named = self._named(library.name, library.version)
            copies = []
            for what, file in self._files(library, named):
                if owner := self._installations.owner(file):
                    copies.append(owner)
                elif named and _same_package(what, file, named):
                    copies.append(named)
                else:
                    stale.append(f"{what} would come from another copy than {library.name} {library.version}")
            copies = list(dict.fromkeys(copies)) or list(filter(None, [named]))
            if not self._running:  # a verifier with another Python or processor cannot have this build
                copies = [copy for copy in copies if not _for_another_machine(library, copy)]
            if not copies:
                absent.append(f"{library.name} {library.version}")
            found += copies
            for copy in copies:
                stale += _differences(library, builds, copy)
                stale += filter(None, [library_difference(copy) if self._running else None])
            if len(builds) > 1 and copies and self._running and library.sha256 not in {copy.sha256 for copy in copies}:
                stale.append(f"{library.name} {library.version} was loaded when it was measured, and is not here")
        return stale, absent, found

    def _files(self, library: Library, named: Installation | None) -> Iterator[tuple[str, str]]:
        """For each of its modules and shared objects, the file that is used here, if that can be told."""
        vendored = [os.path.normpath(self._folder / library.folder)] if library.folder else []
        for module in library.modules or (() if library.objects else _packages(library, named)):
            loaded = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") if self._running else None
            if file := loaded if isinstance(loaded, str) else find_module(module, [*vendored, *self._entries]):
                yield module, str(file)
        folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
        for name in library.objects:
            if not name.startswith("lib"):
                continue  # an extension module, which is found through its package
            mapped = [path for path in self._objects if os.path.basename(path).split(".so")[0] == name.split(".so")[0]]
            # Only where it runs does the linker's search path count. A system folder there is usually outranked.
            searched = (absolute(os.path.join(folder, name)) for folder in folders if self._running)
            found = mapped or [path for path in searched if os.path.isfile(path) and not path.startswith("/usr/")][:1]
            yield from ((name, path) for path in found)


def _differences(library: Library, builds: set[tuple[str, str, str]], copy: Installation) -> list[str]:
    # Format 1 knew no version for a library that `setup.py install` had brought, and named it by its folder.
    if library.version == UNVERSIONED and copy.version != library.version:
        folder = Installations().named(library.name, library.version)
        same = folder is not None and folder.sha256 == library.sha256
        return [] if same else [f"the files of {library.name} differ here"]
    if (library.name, copy.version, copy.sha256) in builds:
        return []
    if copy.version != library.version:
        return [f"{library.name} was {library.version} and is {copy.version} here"]
    return [f"the files of {library.name} {library.version} differ here"]


def _for_another_machine(library: Library, copy: Installation) -> bool:
    if not (library.tag and copy.tag and copy.version == library.version):
        return False
    # A wheel that was built here again differs from a published one in the first word of its platform only.
    ours, theirs = (re.sub(r"(many|musl)?linux(_\d+_\d+|\d+)?", "linux", tag) for tag in (library.tag, copy.tag))
    return ours != theirs and "none-any" not in ours + theirs


def _packages(library: Library, named: Installation | None) -> set[str]:
    """Format 1 did not record the modules, so they are taken from what is installed."""
    if named is None or library.version == UNVERSIONED:
        return set()
    paths = (name.removesuffix(".py").removesuffix("/__init__") for name in named.files if name.endswith(".py"))
    return {path for path in paths if path.isidentifier() and path not in ("test", "tests", "examples", "benchmarks")}


def _same_package(module: str, file: str, installed: Installation) -> bool:
    """Whether a copy that was not installed has the same bytes as the one that was."""
    path = Path(file)
    if home(file) == "stdlib":
        return True  # the name was never the library's
    if not (path.name.startswith("__init__.") or "." not in module):
        twins = [installed.site / name for name in installed.files if os.path.basename(name) == path.name == module]
    else:
        path = path.parent if path.name.startswith("__init__.") else path
        twins = [installed.site.joinpath(*module.split(".")[:-1], path.name)]
    return any(twin.exists() and tree_digest(twin) == tree_digest(path) for twin in twins)
