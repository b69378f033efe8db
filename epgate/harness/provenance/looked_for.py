"""What a subject looked for or listed, where a new file would change what it does."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from epgate.harness.provenance import products
from epgate.harness.provenance.digests import sha256_if_there
from epgate.harness.provenance.events import LeftOut, Mark, Use
from epgate.harness.provenance.libraries import Installations
from epgate.harness.provenance.naming import PATTERN, WAY, fixed_place, is_system, matching
from epgate.harness.provenance.observed import Observed, is_intermediate
from epgate.harness.provenance.places import PACKAGE, home, module_files
from epgate.harness.provenance.privacy import encodable
from epgate.receipts.schema import Listing, Place

_MOST_MATCHES = 1000


class LookedFor:
    """Make one when the files that were read have been bound."""

    def __init__(self, run: Observed) -> None:
        self._run = run
        self._relative = {event[0]: event[1] for event in self._run.events["relative"]}
        self._add_unfound()

    def lookups(self) -> tuple[Place, ...]:
        return _ordered(self._lookups())

    def present(self, used: Collection[str]) -> tuple[Place, ...]:
        return _ordered(self._present(used))

    def missing(self) -> tuple[Place, ...]:
        return _ordered(self._missing())

    def listings(self) -> tuple[Listing, ...]:
        return *self._listings(), *self._matches(), *self._shelves()

    def _lookups(self) -> Iterator[Place]:
        spec = self._run.spec
        for folder, name in self._run.events["lookup"]:
            stem = Path(folder or (spec.base if spec.module else self._run.naming.folder), name)
            place = self._run.naming.place(Use("file", str(stem), ""))
            answers = [str(file) for file in module_files(stem)[:1]]
            known = all(
                file == spec.file or any(f.check != "guard" for f in self._run.bound.get(file, ())) for file in answers
            )
            if place.origin == "subject" and known:
                yield place

    def _present(self, used: Collection[str]) -> Iterator[Place]:
        """That such a file exists may be all that the subject asks."""
        for (name,) in self._run.events["present"]:
            path, digest = Path(name), sha256_if_there(name)
            if name in used or name in self._run.made or name == self._run.spec.file:
                continue
            lasting = self._run.naming.in_project(path) and not self._run.naming.in_cache(path)
            if lasting and digest and products.inputs_of(name, digest) is None:
                yield self._run.naming.place(Use("file", name, ""))
                yield from self._way(name) if name in self._relative else ()
            else:
                self._run.unbound[LeftOut.PROBED].add(path.name)

    def _way(self, name: str) -> Iterator[Place]:
        if place := self._run.naming.way(Path(name), self._relative.get(name, "")):
            yield place.model_copy(update={"path": encodable(place.path)})
        if way := self._run.by_option(Path(name)):
            yield Place(origin="subject", path=WAY + way)

    def _add_unfound(self) -> None:
        """What programs missed, where a new file could take the place of one that was used."""
        folders = {folder for name in self._run.headers for folder in Path(name).parents if len(folder.parts) > 2}
        for name, suffix in self._run.events["unfound"]:
            path = Path(name)
            near = self._run.naming.in_project(path) or path.parent in folders
            if near and not (self._is_passing(path) or is_intermediate(path) or os.path.lexists(name)):
                self._run.events["matched" if suffix else "missing"].append(
                    (name, f"**/*{suffix}") if suffix else (name,)
                )

    def _missing(self) -> Iterator[Place]:
        for (name,) in self._run.events["missing"]:
            path, installed = Path(name), home(name) == "library"
            if name in self._run.made or os.path.lexists(name) or self._run.naming.keyed_cache(path):
                continue
            if not installed and self._is_passing(path):  # a library lies among Python's own folders
                self._run.unbound[LeftOut.PROBED].add(path.name)
            else:
                yield from self._way(name)
                place = self._run.naming.place(Use("file", name, "", marks=Mark.INSTALLED if installed else ""))
                yield place.model_copy(update={"path": encodable(place.path)})

    def _is_passing(self, path: Path) -> bool:
        """Whether it lies where files come and go, or differ between machines."""
        naming = self._run.naming
        cached = naming.in_cache(path) or naming.keyed_cache(path) is not None
        return cached or naming.is_temporary(path) or is_system(str(path), self._run.spec.file)

    def _matches(self) -> Iterator[Listing]:
        """What each pattern matched. A folder that was listed without one is taken to want what it gave."""
        patterns = {(Path(folder), pattern) for folder, pattern in self._run.events["matched"]}
        read = [path for path, file in self._run.compared() if file.check == "always"]
        for folder in {Path(name) for (name,) in {*self._run.events["listed"]} - {*self._run.events["searched"]}}:
            if any(folder == top or ("/" in pattern and top in folder.parents) for top, pattern in patterns):
                continue
            if not matching(folder, "*"):
                patterns.add((folder, "*"))
                continue
            self._run.unbound[LeftOut.LISTED].add(folder.name)
            if not self._run.naming.in_project(folder):
                patterns |= {(folder, f"*{path.suffix}") for path in read if path.parent == folder and path.suffix}
            if any(folder in path.parent.parents for path in read):
                patterns.add((folder, "*/"))
        for folder, pattern in sorted(patterns):
            names = None if self._is_passing(folder / "_") else matching(folder, pattern)
            # Logs and receipts gather beside the subject.
            beside = pattern.strip("*/") == "" and self._run.naming.folder.is_relative_to(folder)
            if names is None or beside or len(names) > _MOST_MATCHES or any(self._is_made(folder / n) for n in names):
                self._run.unbound[LeftOut.LISTED].add(folder.name)
                continue
            inside = self._run.naming.in_project(folder) or folder.is_relative_to(PACKAGE)
            place = self._run.naming.place(Use("file", str(folder), ""))
            for each in dict.fromkeys((place, place if inside else fixed_place(folder), *self._way(str(folder)))):
                path = encodable(f"{each.path}{PATTERN}{pattern}")
                yield Listing(origin=each.origin, path=path, names=tuple(map(encodable, names)))

    def _is_made(self, path: Path) -> bool:
        """By this run or an earlier one, or for this machine, so that another checkout need not have it."""
        name = str(path)
        if name in self._run.made or any(made.startswith(name + os.sep) for made in self._run.made):
            return True
        if name in self._run.bound:
            return any(file.check == "guard" for file in self._run.bound[name])
        return (digest := sha256_if_there(name)) is not None and products.inputs_of(name, digest) is not None

    def _listings(self) -> Iterator[Listing]:
        """Only names like those of the files that it then read, since a folder also holds logs and receipts."""
        for (name,) in self._run.events["listed"]:
            folder, place = Path(name), self._run.naming.place(Use("file", name, ""))
            read = (path for path, files in self._run.bound.items() if any(file.check == "always" for file in files))
            suffixes = sorted({Path(path).suffix for path in read if Path(path).parent == folder} - {""})
            if place.origin in ("subject", "epgate") and suffixes and folder.is_dir():
                names = [path for path in folder.iterdir() if path.suffix in suffixes]
                if not any(str(path) in self._run.made for path in names):
                    listed = tuple(sorted(encodable(path.name) for path in names))
                    yield Listing(origin=place.origin, path=place.path, names=listed)

    def _shelves(self) -> Iterator[Listing]:
        """A library's digest covers the files that it came with, and not a tuning table that is put beside them."""
        for (name,) in self._run.events["shelf"]:
            names = Installations().additions(Path(name))
            if any(self._is_made(Path(name, each)) for each in names):
                self._run.unbound[LeftOut.LISTED].add(os.path.basename(name))
            else:
                place = self._run.naming.place(Use("file", name, "", marks=Mark.INSTALLED))
                yield Listing(
                    origin=place.origin, path=encodable(f"{place.path}{PATTERN}*"), names=(*map(encodable, names),)
                )


def _ordered(places: Iterable[Place]) -> tuple[Place, ...]:
    return tuple(sorted(set(places), key=lambda place: (place.origin, place.path)))
