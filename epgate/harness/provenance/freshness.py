"""Whether a receipt describes the code as it is now. Nothing is imported to find out."""

import functools
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from epgate.harness.inputs.models import DEFAULT_MODEL
from epgate.harness.provenance import trainer, variables
from epgate.harness.provenance.digests import image_sha256, sha256_if_there
from epgate.harness.provenance.libraries import Installations
from epgate.harness.provenance.library_copies import LibraryCopies
from epgate.harness.provenance.linker import Linker, replaced_objects
from epgate.harness.provenance.loaded import LoadedCode, Process
from epgate.harness.provenance.loaded import Running as Running
from epgate.harness.provenance.naming import PATTERN, WAY, matching, reveal
from epgate.harness.provenance.option_paths import OPTION, OptionPaths
from epgate.harness.provenance.places import PACKAGE, find_module, home, module_files
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.provenance.suite import suite_digest
from epgate.receipts.options import same_options
from epgate.receipts.requirement import Evidence
from epgate.receipts.schema import Code, Listing, Place, Receipt, SourceFile
from epgate.subjects.registry import BUILT_IN


@dataclass
class _Comparison:
    stale: str | None = None
    unchecked: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


class Checkout:
    """One subject's code on this machine. `root` is the checkout to judge, if this program does not run from it."""

    def __init__(
        self,
        spec: SubjectSpec,
        suites: Collection[str] = (),
        *,
        root: Path | None = None,
        running: Running | None = None,
        options: Mapping[str, object] | None = None,
    ) -> None:
        self._options = options or {}
        self._named = OptionPaths(self._options)
        self._spec, self._root, self._running = spec, root, running
        # A change to epgate's own subjects is judged by its copy of them, not by the verifier's.
        self._package = root.resolve() / "epgate" if root and (root / "epgate" / "subjects").is_dir() else PACKAGE
        self._own = Path(spec.file)
        self._built_in = self._own.is_relative_to(PACKAGE)
        if self._built_in:
            self._own = self._package / self._own.relative_to(PACKAGE)
        self._suites = {suite_digest(), *suites}
        self._entries = self._import_path()
        self._compared: dict[tuple[int, bool], tuple[Code, _Comparison]] = {}  # by identity, which is cheap
        self._digest = functools.cache(sha256_if_there)
        self._objects = Linker().new()
        self._process = running and Process(running, spec, self._objects)
        self._libraries = LibraryCopies(self._own.parent, self._entries, self._objects, running=running is not None)

    def is_about(self, receipt: Receipt) -> bool:
        """The same class in a file of the same name, wherever that was and however it was named to `run`."""
        subject = receipt.subject
        if self._spec.built_in and subject.name in BUILT_IN:
            return subject.name == self._spec.name
        return subject.code.entry == self._spec.entry and os.path.basename(subject.code.files[0].path) == self._own.name

    def evidence(self, source: str, receipt: Receipt) -> Evidence:
        code = receipt.subject.code
        given = same_options(receipt.subject.options, self._options)
        if (key := (id(code), given)) not in self._compared:
            self._compared[key] = code, self._comparison(code, given)
        _, found = self._compared[key]
        stale, doubts = found.stale, found.doubts
        if self._running:
            stale = stale or next(trainer.new_plugins(receipt, self._objects), None)
            doubts = [*doubts, *trainer.switches(receipt)]
        if stale is None and receipt.suite not in self._suites:
            stale = f"it was measured by another version of the gates (suite {receipt.suite})"
        failed = stale and any(result.verdict == "failed" for result in receipt.results)
        remaining = frozenset(file.path for file in code.files if failed and self._remains(file))
        setting, default = receipt.setting, DEFAULT_MODEL.experts
        rounded = setting.model is None and setting.geometry.experts == -(-default // setting.world) * setting.world
        nominal = default if rounded else None
        return Evidence(source, receipt, stale, tuple(found.unchecked), remaining, nominal, tuple(doubts))

    def _import_path(self) -> list[str]:
        """As a rank would have it, or as the trainer has it."""
        entries = list(sys.path)
        launched_from = ("", os.getcwd(), os.path.dirname(os.path.realpath(sys.argv[0] if sys.argv else "")))
        if not self._running and not sys.flags.safe_path and entries[:1] and entries[0] in launched_from:
            del entries[0]
        if self._built_in:
            return entries
        spec = self._spec
        return [spec.base, *entries] if spec.module else [str(self._own.parent), *entries, spec.base]

    def _comparison(self, code: Code, same_options: bool) -> _Comparison:
        found = _Comparison()
        found.stale = next(self._differences(code, same_options, found.unchecked, found.doubts), None)
        return found

    def _differences(self, code: Code, same_options: bool, unchecked: list[str], doubts: list[str]) -> Iterator[str]:
        own, *others = code.files
        if code.entry != self._spec.entry or self._digest(self._own) != own.sha256:
            yield f"{self._own.name} has changed"
        located = {self._own: own}
        for file in (file for file in others if file.check != "guard"):
            named = self._named.follow(file.by_option) if file.by_option and same_options else None
            # Outside the checkout the option is the way to it, wherever this user's home is.
            outside = named and named.is_absolute() and file.origin in ("home", "machine")
            path = named if outside else self._locate(file)
            if path is not None and self._digest(path) is not None:
                located[path] = file
                yield from self._file_differences(file, path)
            elif file.check == "if-present" or (self._may_be_elsewhere(file) and not self._running):
                unchecked.append(f"{_shown(file)} is not here, so it was not checked here")
                if self._running and file.module and file.module not in sys.modules:
                    doubts.append(
                        f"{_shown(file)} is not here yet, so what takes its place will not have been compared"
                    )
            else:
                yield f"{_shown(file)} {'is not on the import path' if file.origin == 'path' else 'is gone'}"
            if named and named != path:
                yield from self._named_differences(file, named, unchecked)
        yield from self._new_files(code, located)
        yield from self._libraries.differences(code.libraries, unchecked)
        built = [file for file in others if file.check == "guard"]
        if not self._process:
            if names := sorted({os.path.basename(file.path) for file in built}):
                unchecked.append(f"only the guard compares what is built for each machine: {', '.join(names)}")
            return
        yield from trainer.new_modules(code, doubts)
        yield from self._built_differences(built)
        ignored = self._process.running.ignored_variables
        yield from filter(None, [variables.difference(code.variables, os.environ, ignored)])
        loaded = LoadedCode(self._process, code, located, self._libraries.copies(code.libraries))
        yield from loaded.differences()
        doubts += loaded.doubts

    def _file_differences(self, file: SourceFile, path: Path) -> Iterator[str]:
        if self._digest(path) != file.sha256:
            yield f"{_shown(file)} has changed"
        # With a root, the import path is the verifier's, and says nothing of that checkout.
        elif file.on_import_path and file.module and file.origin != "epgate" and not self._root:
            imported = find_module(file.module, self._entries)
            if imported and self._digest(imported) != file.sha256:
                yield f"{file.module} would be imported from another copy than {_shown(file)}"

    def _named_differences(self, file: SourceFile, path: Path, unchecked: list[str]) -> Iterator[str]:
        """A relative option may have been meant from the subject's folder, and only a trainer's is known."""
        shown = f"the copy of {_shown(file)} that an option names"
        if (digest := self._digest(path) if path.is_absolute() or self._running else None) is not None:
            if digest != file.sha256:
                yield f"{shown} has changed"
        # An option that names the whole checkout, or more, need not be how the subject came to the file.
        elif (
            path.is_absolute()
            and self._running
            and file.check == "always"
            and not f"{file.by_option}".endswith(f"/{file.path}")
        ):
            yield f"{shown} is gone"
        elif path.is_absolute():
            unchecked.append(f"{shown} is not here, so it was not checked here")

    def _new_files(self, code: Code, located: Collection[Path]) -> Iterator[str]:
        for place in code.lookups:
            for path in module_files(Path(os.path.normpath(self._own.parent / place.path)))[:1]:
                if path not in located:
                    yield f"{os.path.relpath(path, self._own.parent)} is new, and would be imported"
        for place in code.present:
            if (self._running or not _is_way(place)) and not ((found := self._at(place)) and found.exists()):
                yield f"{_shown(place)} is gone"
        for place in code.missing:
            # What else lies on the verifier's machine says nothing of where the subject will run.
            if not self._running and (place.origin in ("home", "machine") or _is_way(place)):
                continue
            found = self._at(place)
            if found and (os.path.isfile(found) or (place.origin == "subject" and matching(found, "*"))):
                yield f"{_shown(place)} is new, and the subject looks for it"
        for listing in code.listings:
            if PATTERN in listing.path:
                yield from self._match_differences(listing)
                continue
            suffixes = {Path(name).suffix for name in listing.names}
            folder = self._at(listing)
            names = set()
            if folder and folder.is_dir():
                names = {path.name for path in folder.iterdir() if path.suffix in suffixes}
            elif any(other.path.startswith(listing.path + PATTERN) for other in code.listings):
                continue  # it lay beside the checkout, and its pattern is also matched where it lay
            for name in sorted(names.symmetric_difference(listing.names)):
                yield f"{listing.path}/{name} is {'new' if name in names else 'gone'}, and its folder is listed"

    def _match_differences(self, listing: Listing) -> Iterator[str]:
        path, _, pattern = listing.path.partition(PATTERN)
        place = Place(origin=listing.origin, path=path)
        if not (folder := self._at(place)) or (_is_way(place) and not self._running):
            return
        names = set(Installations().additions(folder) if place.origin == "site" else matching(folder, pattern))
        # Another machine need not have a folder from outside the checkout. The files that were read say so.
        outside = place.origin in ("home", "machine") or _is_way(place) or path.startswith("..")
        gone = set() if outside and not folder.is_dir() else set(listing.names) - names
        for name in sorted(names.difference(listing.names) | gone):
            yield f"{_shown(place)}/{name} is {'new' if name in names else 'gone'}, and its folder is listed"

    def _built_differences(self, built: list[SourceFile]) -> Iterator[str]:
        """The copy that is loaded, or else the one that will be. One not yet built will be, from bound files."""
        for file in built:
            name = os.path.basename(file.path)
            measured = {other.image_sha256 for other in built if os.path.basename(other.path) == name}
            loaded = [path for path in self._objects if os.path.basename(path) == name and home(path) != "library"]
            if loaded and {os.path.realpath(path) for path in loaded} & replaced_objects():
                # It may have been built in a folder that is gone, but then no other file has taken its place.
                if any(map(os.path.exists, loaded)):
                    yield f"{name} was replaced after this process loaded it"
                continue
            copies = loaded or [str(path) for path in [self._locate(file)] if path and path.is_file()]
            if any(image_sha256(path) not in measured for path in copies):
                yield f"{name} is another build than the one that was measured; use that one, or measure this one"

    def _may_be_elsewhere(self, file: SourceFile) -> bool:
        """Whether it is no part of the checkout, so that a machine that only verifies need not have it."""
        if file.origin == "site":
            return not any(Path(entry, file.path.partition("/")[0]).exists() for entry in self._entries)
        return file.origin in ("home", "machine") or (file.origin == "path" and self._built_in)

    def _remains(self, file: SourceFile) -> bool:
        return file.check == "always" and (path := self._locate(file)) is not None and path.is_file()

    def _locate(self, file: SourceFile) -> Path | None:
        """The file that the subject would use here."""
        place, other = self._at(file), None
        if file.origin == "path":
            entries = [*self._entries, *map(str, self._own.parents)]
            return (file.module and find_module(file.module, entries)) or place
        way = file.reached_by or ""
        if way:
            other = _follow(way) if way.startswith(("$", "./")) else reveal(way)
        # A trainer goes that way. A verifier's variables and working directory only help where the checkout cannot.
        if other and way[0] in "$." and (self._running or (file.origin in ("home", "machine") and other.is_file())):
            return other
        return place if other is None or (place and place.is_file()) else other

    def _at(self, place: Place) -> Path | None:
        if _is_way(place):
            way = place.path.removeprefix(WAY)
            return self._named.follow(way) if way.startswith(OPTION) else _follow(way)
        if place.origin in ("path", "site"):
            entries = [*self._entries, *(map(str, self._own.parents) if place.origin == "path" else ())]
            there = os.path.isfile if place.origin == "path" else os.path.exists
            return next((path for entry in entries if there(path := Path(entry, place.path))), None)
        if place.origin == "machine":
            return reveal(place.path)
        folder = {"epgate": self._package, "home": Path.home(), "subject": self._own.parent}[place.origin]
        return Path(os.path.normpath(folder / place.path))


def _is_way(place: Place) -> bool:
    return place.path.startswith(WAY)


def _follow(way: str) -> Path | None:
    """`./PATH` or `$VARIABLE/PATH`, in this process."""
    if not way.startswith("$"):
        return Path(way).absolute()
    name, _, rest = way[1:].partition("/")
    return Path(os.environ[name], rest) if os.environ.get(name) else None


def _shown(place: Place) -> str:
    if _is_way(place):
        return re.sub(rf"^{OPTION}\d+", "an option's path", place.path.removeprefix(WAY))
    return {"machine": os.path.basename(place.path), "home": f"~/{place.path}"}.get(place.origin, place.path)
