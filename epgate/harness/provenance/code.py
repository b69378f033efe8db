"""Turns what the ranks saw into the part of a receipt that says which code was measured."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from epgate.harness.provenance import products, sources
from epgate.harness.provenance.digests import sha256_if_there
from epgate.harness.provenance.events import LeftOut, LibraryUse, Mark, Use
from epgate.harness.provenance.libraries import Installations
from epgate.harness.provenance.naming import PATTERN, FileNaming, fixed_place, is_system, matching
from epgate.harness.provenance.places import PACKAGE, find_module, home, module_files, site_of
from epgate.harness.provenance.privacy import scrub
from epgate.harness.provenance.spec import SubjectSpec
from epgate.receipts.schema import Code, FileCheck, Library, Listing, Place, SourceFile, Unbound, Variable

_BOOKKEEPING = re.compile(r"\.ninja_\w+|build\.ninja|lock|.*\.so\.lock")
_COMPILER = re.compile(r"(.+)/bin/([\w-]+-)?(gcc|[cg]\+\+|clang(\+\+)?|nvcc)(-[\d.]+)?")
_QUOTED_PATH = re.compile(rb"""(?:["']|[=:] *|-I)(/[^\s"'{}$*]+)""")
_MOST_NAMES = 24
_MOST_MATCHES = 1000
_LARGEST_TEXT = 1 << 20


class CodeChanged(RuntimeError):
    """The subject's code was edited while it was being measured, so no one version of it was."""


def bind(spec: SubjectSpec, seen: Iterable[Any], elsewhere: Iterable[Any] = ()) -> Code:
    """`seen` is everything that the ranks' tracers drained, in any order. `elsewhere` is what other ranks saw."""
    return _Binding(spec, seen, elsewhere).code()


class _Binding:
    def __init__(self, spec: SubjectSpec, seen: Iterable[Any], elsewhere: Iterable[Any]) -> None:
        self._spec = spec
        self._events: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        for kind, *rest in sorted({tuple(event) for event in seen}):
            self._events[kind].append(tuple(rest))
        self._made = {path for (path,) in self._events["made"]} | {e[1] for e in elsewhere if e[0] == "made"}
        self._made.discard(spec.file)
        self._began = min((int(began) for (began,) in self._events["began"]), default=0)
        self._naming = FileNaming(spec, {event[0]: event[1] for event in self._events["location"]})
        self._unbound: dict[str, set[str]] = defaultdict(set)
        for reason, name in self._events["unbound"]:
            self._unbound[reason].add(name)
        compilers = (match[1] for (path,) in self._events["started"] if (match := _COMPILER.fullmatch(path)))
        toolkits = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
        self._toolchains = [
            Path(folder)
            for folder in (*compilers, *toolkits)
            if folder != "/usr/local" and not self._naming.folder.is_relative_to(folder)
        ]
        self._relative = {event[0]: event[1] for event in self._events["relative"]}
        self._bound: dict[str, list[SourceFile]] = {}
        self._inputs: dict[str, str] = {}  # the files that a product of this run may have been made from

    def code(self) -> Code:
        spec = self._spec
        own = self._naming.place(Use("module", spec.file, ""))
        if (own_digest := sha256_if_there(spec.file)) is None:
            raise CodeChanged(f"{own.path} was removed while {spec.name} was being measured")
        uses: dict[str, list[Use]] = defaultdict(list)
        for kind in ("module", "file"):
            for event in self._events[kind]:
                uses[event[0]].append(Use(kind, *event))
        if any(use.sha256 != own_digest for use in uses.pop(spec.file, ())):
            raise self._changed(own.path)
        waiting = list(uses.values())
        while waiting:
            inputs = self._file(waiting.pop())
            new = {
                path: [Use("file", path, digest, marks=Mark.PROGRAM)]
                for path, digest in inputs.items()
                if path not in uses
            }
            uses |= new
            waiting += new.values()
        libraries = self._libraries()
        self._remember_products()
        files = {file for files in self._bound.values() for file in files}
        files |= {*self._through_links(), *self._spelt_out()}
        self._name_unimported(uses)
        asked = {name for folder, name in self._events["lookup"] if not folder} - sys.stdlib_module_names
        asked -= {use.module for some in uses.values() for use in some}
        asked -= {module.partition(".")[0] for library in libraries for module in library.modules}
        return Code(
            files=(
                SourceFile(origin=own.origin, path=own.path, sha256=own_digest),
                *sorted(files, key=lambda file: (file.origin, file.path, file.sha256)),
            ),
            libraries=libraries,
            entry=spec.entry,
            lookups=_ordered(self._lookups()),
            absent=tuple(sorted(name for name in asked if not find_module(name, sys.path))),
            present=_ordered(self._present(uses)),
            missing=_ordered(self._missing()),
            listings=(*self._listings(), *self._matches()),
            variables=tuple(self._variables()),
            unbound=tuple(_unbound(reason, names) for reason, names in sorted(self._unbound.items())),
        )

    def _changed(self, what: str) -> CodeChanged:
        return CodeChanged(f"{what} changed while {self._spec.name} was being measured, or differs between nodes")

    def _file(self, uses: list[Use]) -> dict[str, str]:
        """Bind one file, or say why not. Returns the inputs of the earlier run that made it, which are bound for it."""
        naming, name = self._naming, uses[0].path
        path, now = Path(name), sha256_if_there(name)
        mapped = any(use.has(Mark.MAPPED) for use in uses)
        by_programs = all(use.has(Mark.PROGRAM) for use in uses)
        unchanged = all(use.sha256 == now for use in uses)
        if cache := naming.keyed_cache(path):
            self._unbound[LeftOut.COMPILED].add(cache)
            return {}
        if by_programs and any(path.is_relative_to(folder) for folder in self._toolchains):
            self._unbound[LeftOut.SYSTEM].add("a compiler's own files")
            return {}
        earlier = [use for use in uses if int(use.changed_ns) < self._began]  # as it was before the run
        # A rank may have died before it could tell of what it wrote.
        made = name in self._made or (not earlier and naming.is_temporary(path))
        inputs = products.inputs_of(name, now) if now and (unchanged or made) else None
        current = inputs is not None and all(sha256_if_there(file) == digest for file, digest in inputs.items())
        managed = (
            is_system(name, self._spec.file) or naming.in_cache(path) or any(use.has(Mark.DEPENDENCY) for use in uses)
        )
        if mapped and (made or current or managed):
            self._add(uses, "guard")
        elif _BOOKKEEPING.fullmatch(path.name) or (by_programs and _is_intermediate(path)):
            self._unbound[LeftOut.COMPILED].add(f"*{path.suffix}" if path.suffix else path.name)
        elif made and inputs is None and earlier and all(use.sha256 == now for use in earlier):
            self._add(earlier, "if-present")  # an input, which the run wrote back as it was
        elif made or current:
            self._unbound[LeftOut.WRITTEN].add(path.name)
        else:
            place = naming.place(uses[0])
            outside = place.origin in ("home", "machine")
            # It may lie on another node only.
            if not unchanged and not (now is None and outside and len({use.sha256 for use in uses} - {""}) == 1):
                raise self._changed(path.name if outside else place.path)
            self._add(uses, "if-present" if naming.in_cache(path) or (outside and by_programs) else "always")
            if not any(use.kind == "module" for use in uses) and now:
                self._inputs[name] = now
        return inputs if inputs and current and not made else {}

    def _add(self, uses: list[Use], check: FileCheck) -> None:
        best = max(uses, key=lambda use: (bool(use.module), use.has(Mark.ON_PATH), bool(use.relative)))
        path, place = Path(best.path), self._naming.place(best)
        reached_by = self._naming.reached_by(best, place)
        if check == "guard":
            uses = [use for use in uses if use.has(Mark.MAPPED)]
            if self._naming.is_temporary(path):  # so only its name can be known again
                place, reached_by = Place(origin="machine", path=f"#/{path.name}"), None
        self._bound[best.path] = [
            SourceFile(
                origin=place.origin,
                path=_text(place.path),
                sha256=use.sha256,
                module=best.module or None,
                on_import_path=best.has(Mark.ON_PATH) or best.has(Mark.BEHIND_PATH),
                reached_by=reached_by and _text(reached_by),
                check=check,
                image_sha256=(check == "guard" and use.image_sha256) or None,
            )
            for use in uses
            if use.sha256
        ]
        if not self._bound[best.path]:
            self._unbound[LeftOut.WRITTEN].add(path.name)

    def _compared(self) -> Iterator[tuple[Path, SourceFile]]:
        return ((Path(name), file) for name, files in self._bound.items() for file in files if file.check != "guard")

    def _through_links(self) -> Iterator[SourceFile]:
        """A file that it reached by resolving a link is bound by the link's name too, which may be retargeted."""
        for (name,) in self._events["link"]:
            target = os.path.realpath(name)
            if name in self._made or self._naming.folder.is_relative_to(target):
                continue
            for path, file in self._compared():
                if path.is_relative_to(target) and str(other := name / path.relative_to(target)) not in self._bound:
                    inside = self._naming.in_project(other)
                    place = self._naming.place(Use("file", str(other), "")) if inside else fixed_place(other)
                    yield _copy(file, place, file.check if inside and file.origin == "subject" else "if-present")

    def _spelt_out(self) -> Iterator[SourceFile]:
        """A file of the project whose absolute path a bound file holds is read there from any other checkout too."""
        texts = {self._spec.file, *(str(path) for path, file in self._compared() if file.check == "always")}
        small = (name for name in texts if os.path.isfile(name) and os.path.getsize(name) <= _LARGEST_TEXT)
        spelt = {
            Path(os.fsdecode(found))
            for text in map(sources.content, small)
            if b"\0" not in text  # a binary holds the paths of its sources, and does not read them
            for found in _QUOTED_PATH.findall(text)
        }
        spelt = set(filter(self._naming.in_project, spelt))
        for path, file in self._compared():
            if file.origin == "subject" and not spelt.isdisjoint((path, *path.parents)):
                yield _copy(file, fixed_place(path), "if-present")

    def _name_unimported(self, used: Collection[str]) -> None:
        """An import in a branch that no case took."""
        for name, module in {(event[0], event[2]) for event in self._events["module"] if len(event) > 2}:
            path = Path(name)
            if name != self._spec.file and not self._naming.in_project(path):
                continue
            package = module if path.name == "__init__.py" else module.rpartition(".")[0]
            top = path.parents[min(package.count(".") + bool(package), len(path.parents) - 1)]
            folders = list(dict.fromkeys(map(str, (self._naming.folder, top, self._spec.base))))
            for imported in sources.imports(sources.content(name), package):
                found = find_module(imported.removeprefix("_subject_package."), folders)
                if found and str(found) not in used and str(found) != self._spec.file and home(str(found)) == "local":
                    self._unbound[LeftOut.NOT_IMPORTED].add(imported.removeprefix("_subject_package."))

    def _remember_products(self) -> None:
        for (name,) in self._events["made"]:
            kept = any(file.check != "guard" for file in self._bound.get(name, ()))
            lasting = not self._naming.keyed_cache(Path(name)) and not self._naming.is_temporary(Path(name))
            if name in self._made and lasting and not kept and (digest := sha256_if_there(name)):
                products.remember(name, digest, self._inputs)

    def _libraries(self) -> tuple[Library, ...]:
        installations, tags = Installations(), {}
        copies: dict[tuple[str, str, str], list[LibraryUse]] = defaultdict(list)
        for use in (LibraryUse("library", *event) for event in self._events["library"]):
            now = installations.owner(use.path)
            if now is None or (now.name, now.version, now.sha256) != (use.name, use.version, use.sha256):
                raise self._changed(f"the library {use.name}")
            copies[use.name, use.version, use.sha256].append(use)
            tags[use.name, use.version, use.sha256] = now.tag
        return tuple(
            Library(
                name=name,
                version=version,
                sha256=digest,
                tag=tags[name, version, digest],
                folder=self._vendored(uses),
                modules=tuple(sorted({use.module for use in uses} - {""})),
                objects=tuple(sorted({os.path.basename(use.path) for use in uses if Mark.MAPPED in use.marks})),
            )
            for (name, version, digest), uses in sorted(copies.items())
        )

    def _vendored(self, uses: list[LibraryUse]) -> str | None:
        """The folder of the project that the subject itself took this library from, if it did."""
        site = Path(site_of(uses[0].path) or "/")
        if not self._naming.in_project(site) or any(Mark.ON_PATH in use.marks.split() for use in uses):
            return None
        return _text(os.path.relpath(site, self._naming.folder)) if any(use.module for use in uses) else None

    def _lookups(self) -> Iterator[Place]:
        spec = self._spec
        for folder, name in self._events["lookup"]:
            stem = Path(folder or (spec.base if spec.module else self._naming.folder), name)
            place = self._naming.place(Use("file", str(stem), ""))
            answers = [str(file) for file in module_files(stem)[:1]]
            known = all(
                file == spec.file or any(f.check != "guard" for f in self._bound.get(file, ())) for file in answers
            )
            if place.origin == "subject" and known:
                yield place

    def _present(self, used: Collection[str]) -> Iterator[Place]:
        """That such a file exists may be all that the subject asks."""
        for (name,) in self._events["present"]:
            path, digest = Path(name), sha256_if_there(name)
            if name in used or name in self._made or name == self._spec.file:
                continue
            lasting = self._naming.in_project(path) and not self._naming.in_cache(path)
            if lasting and digest and products.inputs_of(name, digest) is None:
                yield self._naming.place(Use("file", name, ""))
                yield from self._way(name) if name in self._relative else ()
            else:
                self._unbound[LeftOut.PROBED].add(path.name)

    def _way(self, name: str) -> Iterator[Place]:
        if place := self._naming.way(Path(name), self._relative.get(name, "")):
            yield place.model_copy(update={"path": _text(place.path)})

    def _missing(self) -> Iterator[Place]:
        for (name,) in self._events["missing"]:
            path, installed = Path(name), home(name) == "library"
            if name in self._made or os.path.lexists(name) or self._naming.keyed_cache(path):
                continue
            if self._is_passing(path):
                self._unbound[LeftOut.PROBED].add(path.name)
            else:
                yield from self._way(name)
                place = self._naming.place(Use("file", name, "", marks=Mark.INSTALLED if installed else ""))
                yield place.model_copy(update={"path": _text(place.path)})

    def _is_passing(self, path: Path) -> bool:
        """Whether it lies where files come and go, or differ between machines."""
        naming = self._naming
        cached = naming.in_cache(path) or naming.keyed_cache(path) is not None
        return cached or naming.is_temporary(path) or is_system(str(path), self._spec.file)

    def _matches(self) -> Iterator[Listing]:
        """What each pattern matched. A folder that was listed without one is taken to want what it gave."""
        patterns = {(Path(folder), pattern) for folder, pattern in self._events["matched"]}
        read = [path for path, file in self._compared() if file.check == "always"]
        for folder in {Path(name) for (name,) in {*self._events["listed"]} - {*self._events["searched"]}}:
            if any(folder == top or ("/" in pattern and top in folder.parents) for top, pattern in patterns):
                continue
            if not matching(folder, "*"):
                patterns.add((folder, "*"))
                continue
            self._unbound[LeftOut.LISTED].add(folder.name)
            if not self._naming.in_project(folder):
                patterns |= {(folder, f"*{path.suffix}") for path in read if path.parent == folder and path.suffix}
            if any(folder in path.parent.parents for path in read):
                patterns.add((folder, "*/"))
        for folder, pattern in sorted(patterns):
            names = None if self._is_passing(folder / "_") else matching(folder, pattern)
            # Logs and receipts gather beside the subject.
            beside = pattern.strip("*/") == "" and self._naming.folder.is_relative_to(folder)
            if names is None or beside or len(names) > _MOST_MATCHES or any(self._is_made(folder / n) for n in names):
                self._unbound[LeftOut.LISTED].add(folder.name)
                continue
            inside = self._naming.in_project(folder) or folder.is_relative_to(PACKAGE)
            place = self._naming.place(Use("file", str(folder), ""))
            for each in dict.fromkeys((place, place if inside else fixed_place(folder), *self._way(str(folder)))):
                path = _text(f"{each.path}{PATTERN}{pattern}")
                yield Listing(origin=each.origin, path=path, names=tuple(map(_text, names)))

    def _is_made(self, path: Path) -> bool:
        """By this run or an earlier one, or for this machine, so that another checkout need not have it."""
        name = str(path)
        if name in self._made or any(made.startswith(name + os.sep) for made in self._made):
            return True
        if name in self._bound:
            return any(file.check == "guard" for file in self._bound[name])
        return (digest := sha256_if_there(name)) is not None and products.inputs_of(name, digest) is not None

    def _listings(self) -> Iterator[Listing]:
        """Only names like those of the files that it then read, since a folder also holds logs and receipts."""
        for (name,) in self._events["listed"]:
            folder, place = Path(name), self._naming.place(Use("file", name, ""))
            read = (path for path, files in self._bound.items() if any(file.check == "always" for file in files))
            suffixes = sorted({Path(path).suffix for path in read if Path(path).parent == folder} - {""})
            if place.origin in ("subject", "epgate") and suffixes and folder.is_dir():
                names = [path for path in folder.iterdir() if path.suffix in suffixes]
                if not any(str(path) in self._made for path in names):
                    listed = tuple(sorted(_text(path.name) for path in names))
                    yield Listing(origin=place.origin, path=place.path, names=listed)

    def _variables(self) -> Iterator[Variable]:
        values: dict[str, list[str | None]] = defaultdict(list)
        for kind in ("variable", "assigned"):
            for name, *value in self._events[kind]:
                if kind == "variable" or name in values:
                    values[name].append(value[0] if value else None)
        for name, (given, *others) in sorted(values.items()):
            yield Variable(name=name, value=given, set_to=tuple(dict.fromkeys(v for v in others if v != given)))


def _copy(file: SourceFile, place: Place, check: FileCheck) -> SourceFile:
    return SourceFile(origin=place.origin, path=_text(place.path), sha256=file.sha256, check=check)


def _is_intermediate(path: Path) -> bool:
    in_build_folder = (
        os.path.exists(f"{p}/CMakeCache.txt") and not os.path.exists(f"{p}/CMakeLists.txt") for p in path.parents
    )
    return path.suffix in (".o", ".d") or "CMakeFiles" in path.parts or any(in_build_folder)


def _ordered(places: Iterable[Place]) -> tuple[Place, ...]:
    return tuple(sorted(set(places), key=lambda place: (place.origin, place.path)))


def _unbound(reason: str, names: set[str]) -> Unbound:
    # Shared objects first: they are what a reader looks for.
    ordered = sorted(names, key=lambda name: (".so" not in name, name))
    more = [f"{len(ordered) - _MOST_NAMES} more"] * (len(ordered) > _MOST_NAMES)
    return Unbound(reason=reason, names=(*map(scrub, ordered[:_MOST_NAMES]), *more))


def _text(path: str) -> str:
    """JSON cannot hold a name that is not UTF-8. Escaped, it is found nowhere, so it admits nothing."""
    return path.encode(errors="backslashreplace").decode()
