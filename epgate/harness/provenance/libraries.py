"""Installed libraries: which one a file belongs to, and its digest. Nothing is imported to find out."""

import csv
import functools
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from epgate.harness.provenance.digests import digest_of, remembered, sha256_of
from epgate.harness.provenance.places import find_module, site_of

UNVERSIONED = "unversioned"
_METADATA = (".dist-info", ".egg-info", "EGG-INFO")


@dataclass(frozen=True, eq=False)
class Installation:
    """One copy of a library on this machine."""

    name: str
    version: str
    site: Path
    files: frozenset[str]  # relative to `site`
    tag: str | None = None  # the Python and platform that its wheel was built for

    @functools.cached_property
    def sha256(self) -> str:
        return self.digest()

    def digest(self) -> str:
        """Of its files as they are now."""
        paths = {name: os.path.join(self.site, name) for name in sorted(self.files)}
        return remembered("library", list(paths.values()), lambda: digest_of({n: _digest(p) for n, p in paths.items()}))


class Installations:
    """Reads each folder's metadata once, so one instance describes one moment."""

    def __init__(self) -> None:
        self._listings = functools.cache(_listings)
        self._read = functools.cache(_installation)
        self._loose = functools.cache(_loose)
        self._known: list[Installation] = []

    def owner(self, file: str) -> Installation | None:
        """None for a file that was not installed, or that someone added to an installed package."""
        if (site := site_of(file)) is None:
            return None
        relative = file[len(site) + 1 :]
        top = relative.partition("/")[0]
        for known in self._known:
            if relative in known.files and str(known.site) == site:
                return known
        listings = self._listings(site)
        for info, listing in listings.items():
            if f"\n{relative}," in listing or (info.suffix != ".dist-info" and f"\n{top.split('.')[0]}," in listing):
                self._known.append(found := self._read(info))
                return found
        if any(f"\n{top}/" in listing for listing in listings.values()):
            return None
        return self._read(Path(site, top)) if _is_zipped_egg(Path(site, top)) else self._loose(Path(site, top))

    def additions(self, folder: Path) -> list[str]:
        """The files that someone put into this folder of an installed package."""
        return sorted(path.name for path in folder.glob("[!.]*") if path.is_file() and not self.owner(str(path)))

    def named(self, name: str, version: str) -> Installation | None:
        """The first of this name on the import path. `version` only says whether it came with metadata."""
        if version != UNVERSIONED:
            for distribution in metadata.distributions(name=name):
                info = getattr(distribution, "_path", None)
                if isinstance(info, zipfile.Path):
                    return self._read(Path(str(info.root.filename)))
                if info is not None:
                    return self._read(Path(info).absolute())
            return None
        if file := find_module(name, sys.path):
            return self._loose(file.parent if file.name.startswith("__init__.") else file)
        for entry in map(Path, sys.path):
            if entry.suffix == ".egg" and entry.name.split(".")[0] == name:  # as format 1 named an egg
                return self._loose(entry)
            if (entry / name).is_dir():
                return self._loose(entry / name)
        return None


def is_metadata(file: str) -> bool:
    return any(part.endswith(_METADATA) for part in file.split("/")) or file.endswith(".pth")


def tree_digest(path: Path) -> str:
    """Of a package or a module, wherever it lies."""
    return _loose(path).sha256


def _is_zipped_egg(path: Path) -> bool:
    return path.suffix == ".egg" and zipfile.is_zipfile(path)


def _listings(site: str) -> dict[Path, str]:
    """For each library in the folder, lines that begin with a file of it, or for an egg with a top-level name."""
    found = {}
    for pattern in ("*.dist-info/RECORD", "*.egg-info/top_level.txt", "EGG-INFO/top_level.txt"):
        for path in sorted(Path(site).glob(pattern)):
            text = path.read_text("utf-8", "replace")
            found[path.parent] = "\n" + (text if path.name == "RECORD" else ",\n".join([*text.split(), ""]))
    return found


def _installation(info: Path) -> Installation:
    if info.is_file() and _is_zipped_egg(info):
        about = metadata.PathDistribution(zipfile.Path(info, "EGG-INFO/")).metadata  # type: ignore[arg-type, unused-ignore]
        return Installation(about["Name"], about["Version"], info.parent, frozenset([info.name]))
    distribution, site = metadata.Distribution.at(info), info.parent
    if (record := distribution.read_text("RECORD")) is not None:
        names = [row[0] for row in csv.reader(record.splitlines()) if len(row) == 3]
    elif info.name == "EGG-INFO":
        names = list(_walk(site, site))
    else:  # `setup.py install` lists no files, only the packages and modules that it brought
        tops = (distribution.read_text("top_level.txt") or "").split()
        paths = [path for path in site.iterdir() if path.name.split(".")[0] in tops]
        names = [name for path in paths for name in _walk(path, site)]
    # Scripts, bytecode and the installer's own notes differ between two installs of one wheel.
    files = (
        n
        for n in names
        if not (n.startswith("..") or n.endswith((".pyc", ".pth")) or n.split("/")[0].endswith(_METADATA))
    )
    about, tags = (
        distribution.metadata,
        sorted(re.findall(r"^Tag: *(\S+)", distribution.read_text("WHEEL") or "", re.MULTILINE)),
    )
    return Installation(
        about["Name"] or info.stem, about["Version"] or "0", site, frozenset(files), tags[0] if tags else None
    )


def _loose(path: Path) -> Installation:
    """A package or module that no installer's record lists."""
    return Installation(path.name.split(".")[0], UNVERSIONED, path.parent, frozenset(_walk(path, path.parent)))


def _walk(path: Path, site: Path) -> Iterator[str]:
    for file in path.rglob("*") if path.is_dir() else [path]:
        # Python writes a .pyc under another name first, while other ranks may be looking.
        if file.is_file() and file.suffix != ".pyc" and file.parent.name != "__pycache__":
            yield file.relative_to(site).as_posix()


def _digest(path: str) -> str:
    try:
        return sha256_of(path)
    except OSError:
        return "missing"
