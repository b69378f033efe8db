"""The version and digest of an installed library, found without importing it."""

import base64
import csv
import hashlib
import sys
from importlib import metadata
from pathlib import Path

from epgate.harness.provenance.places import find_module, sha256_of, site_of
from epgate.receipts.schema import Library

UNVERSIONED = "unversioned"
_LARGE = 1 << 20


def owners(files: list[str]) -> list[Library]:
    """The libraries that these installed files belong to."""
    found: dict[Path, Library] = {}
    records: dict[Path, dict[Path, str]] = {}
    for file in files:
        site = Path(site_of(file) or Path(file).parent)
        if site not in records:
            records[site] = {path.parent: "\n" + path.read_text("utf-8") for path in site.glob("*.dist-info/RECORD")}
        relative = Path(file).relative_to(site)
        info = next((info for info, text in records[site].items() if f"\n{relative.as_posix()}," in text), None)
        where = info or site / relative.parts[0]
        if where not in found:
            found[where] = _distribution(metadata.Distribution.at(info)) if info else _loose(where)
    return sorted(found.values(), key=lambda library: library.name)


def installed(name: str, version: str) -> Library | None:
    """The library of this name as it is here, or None. `version` only says whether it came with metadata."""
    if version != UNVERSIONED:
        distribution = next(iter(metadata.distributions(name=name)), None)
        return _distribution(distribution) if distribution else None
    if file := find_module(name, sys.path):
        return _loose(file.parent if file.name.startswith("__init__.") else file)
    return next((_loose(Path(entry, name)) for entry in sys.path if Path(entry, name).is_dir()), None)


def _distribution(distribution: metadata.Distribution) -> Library:
    site = Path(str(distribution.locate_file("")))
    rows = [row for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()) if len(row) == 3]
    record = next((site / row[0] for row in rows if row[0].endswith(".dist-info/RECORD")), None)
    installed_at = record.stat().st_ctime_ns if record and record.exists() else 0
    digests = {}
    for name, recorded, size in rows:
        # Scripts, bytecode and the installer's own notes differ between two installs of one wheel.
        if name.startswith("..") or name.endswith((".pyc", ".pth")) or name.split("/")[0].endswith(".dist-info"):
            continue
        try:
            stat = (site / name).stat()
            # Hashing gigabytes takes seconds, so take the installer's digest of a large file untouched since.
            untouched = stat.st_ctime_ns < installed_at and str(stat.st_size) == size
            if untouched and stat.st_size > _LARGE and recorded.startswith("sha256="):
                digests[name] = base64.urlsafe_b64decode(recorded[7:] + "==").hex()
            else:
                digests[name] = sha256_of(site / name)
        except OSError:
            digests[name] = "missing"
    return Library(name=distribution.name, version=distribution.version, sha256=digest_of(digests))


def _loose(path: Path) -> Library:
    """A package or module that no installer's record lists."""
    files = [file for file in path.rglob("*") if file.is_file() and file.suffix != ".pyc"] if path.is_dir() else [path]
    digests = {file.relative_to(path.parent).as_posix(): sha256_of(file) for file in files}
    return Library(name=path.name.split(".")[0], version=UNVERSIONED, sha256=digest_of(digests))


def digest_of(digests: dict[str, str]) -> str:
    """One digest for a set of named digests."""
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()
