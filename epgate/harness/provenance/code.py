"""Turns what the ranks saw into the part of a receipt that says which code was measured."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from epgate.harness.provenance import products, sources
from epgate.harness.provenance.bound_values import bound_values
from epgate.harness.provenance.digests import sha256_if_there
from epgate.harness.provenance.events import LeftOut, LibraryUse, Mark, Use
from epgate.harness.provenance.libraries import Installations
from epgate.harness.provenance.looked_for import LookedFor
from epgate.harness.provenance.naming import fixed_place, is_system
from epgate.harness.provenance.observed import Observed, is_intermediate
from epgate.harness.provenance.option_paths import OptionPaths
from epgate.harness.provenance.places import PACKAGE, find_module, home, site_of
from epgate.harness.provenance.privacy import encodable, scrub
from epgate.harness.provenance.spec import SubjectSpec
from epgate.harness.provenance.trainer import KERNELS
from epgate.receipts.schema import Code, FileCheck, Library, Place, SourceFile, Unbound, Variable

_BOOKKEEPING = re.compile(r"\.ninja_\w+|build\.ninja|lock|.*\.so\.lock")
_COMPILER = re.compile(r"(.+)/bin/([\w-]+-)?(gcc|[cg]\+\+|clang(\+\+)?|nvcc)(-[\d.]+)?")
_QUOTED_PATH = re.compile(rb"""(?:["']|[=:] *|-I)(/[^\s"'{}$*]+)""")
_MOST_NAMES = 24
_LARGEST_TEXT = 1 << 20


class CodeChanged(RuntimeError):
    """The subject's code was edited while it was being measured, so no one version of it was."""


def bind(
    spec: SubjectSpec, seen: Iterable[Any], elsewhere: Iterable[Any] = (), options: Mapping[str, object] | None = None
) -> Code:
    """`seen` is everything that the ranks' tracers drained, in any order. `elsewhere` is what other ranks saw."""
    return _Binding(Observed(spec, seen, elsewhere, OptionPaths(options or {}))).code()


class _Binding:
    def __init__(self, run: Observed) -> None:
        self._run = run
        compilers = (match[1] for (path,) in self._run.events["started"] if (match := _COMPILER.fullmatch(path)))
        toolkits = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
        self._toolchains = [
            Path(folder)
            for folder in (*compilers, *toolkits)
            if folder != "/usr/local" and not self._run.naming.folder.is_relative_to(folder)
        ]
        self._inputs: dict[str, str] = {}  # the files that a product of this run may have been made from
        self._reads_back = False  # whether a rank read a lasting file that a run wrote
        self._kernels: dict[str, str] = {}  # what this run compiled into a JIT's cache, with its digest

    def code(self) -> Code:
        spec = self._run.spec
        own = self._run.naming.place(Use("module", spec.file, ""))
        if (own_digest := sha256_if_there(spec.file)) is None:
            raise CodeChanged(f"{own.path} was removed while {spec.name} was being measured")
        for (name,) in self._run.events["outdated"]:
            raise CodeChanged(f"the cached bytecode of {name} is out of date, so delete its __pycache__")
        uses: dict[str, list[Use]] = defaultdict(list)
        for kind in ("module", "file"):
            for event in self._run.events[kind]:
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
        files = {file for files in self._run.bound.values() for file in files}
        files |= {*self._through_links(), *self._spelt_out()}
        self._name_unimported(uses)
        asked = {name for folder, name in self._run.events["lookup"] if not folder} - sys.stdlib_module_names
        asked -= {use.module for some in uses.values() for use in some}
        asked -= {module.partition(".")[0] for library in libraries for module in library.modules}
        sought = (
            {name for (name,) in self._run.events["sought"] if name.isidentifier()} - sys.stdlib_module_names - asked
        )
        looked_for = LookedFor(self._run)
        names = {spec.file: own.path} | {name: some[0].path for name, some in self._run.bound.items() if some}
        values, left_out = bound_values(self._run.events["values"], names, files_differ=self._reads_back)
        if left_out:
            self._run.unbound[LeftOut.VALUES] = left_out
        failed = {name for name, own in self._run.events["failed"] if own or KERNELS.fullmatch(name)}
        described = {canonicalize_name(name) for (name,) in self._run.events["version"]}
        if described := described - {canonicalize_name(library.name) for library in libraries} - {"torch", "numpy"}:
            self._run.unbound[LeftOut.VERSIONS] = set(described)
        return Code(
            files=(
                SourceFile(origin=own.origin, path=own.path, sha256=own_digest),
                *sorted(files, key=lambda file: (file.origin, file.path, file.sha256)),
            ),
            libraries=libraries,
            entry=spec.entry,
            lookups=looked_for.lookups(),
            absent=tuple(sorted(name for name in asked if not find_module(name, sys.path))),
            absent_for_libraries=tuple(sorted(name for name in sought if not find_module(name, sys.path))),
            failed_imports=tuple(sorted(failed)),
            present=looked_for.present(uses),
            missing=looked_for.missing(),
            listings=looked_for.listings(),
            values=values,
            variables=tuple(self._variables()),
            unbound=tuple(_unbound(reason, names) for reason, names in sorted(self._run.unbound.items())),
        )

    def _changed(self, what: str) -> CodeChanged:
        return CodeChanged(f"{what} changed while {self._run.spec.name} was being measured, or differs between nodes")

    def _file(self, uses: list[Use]) -> dict[str, str]:
        """Bind one file, or say why not. Returns the inputs of the earlier run that made it, which are bound for it."""
        naming, name = self._run.naming, uses[0].path
        path, now = Path(name), sha256_if_there(name)
        mapped = any(use.has(Mark.MAPPED) for use in uses)
        by_programs = all(use.has(Mark.PROGRAM) for use in uses)
        unchanged = all(use.sha256 == now for use in uses)
        if cache := naming.keyed_cache(path):
            self._run.unbound[LeftOut.COMPILED].add(cache)
            return self._behind_kernel(uses, now, cache) if now else {}
        if by_programs and any(path.is_relative_to(folder) for folder in self._toolchains):
            self._run.unbound[LeftOut.SYSTEM].add("a compiler's own files")
            return {}
        earlier = [use for use in uses if int(use.changed_ns) < self._run.began]  # as it was before the run
        # A rank may have died before it could tell of what it wrote.
        made = name in self._run.made or (not earlier and naming.is_temporary(path))
        inputs = products.inputs_of(name, now) if now and (unchanged or made) else None
        current = inputs is not None and all(sha256_if_there(file) == digest for file, digest in inputs.items())
        managed = (
            is_system(name, self._run.spec.file)
            or naming.in_cache(path)
            or any(use.has(Mark.DEPENDENCY) for use in uses)
        )
        if mapped and (made or current or managed):
            self._add(uses, "guard")
        elif _BOOKKEEPING.fullmatch(path.name) or (by_programs and is_intermediate(path)):
            self._run.unbound[LeftOut.COMPILED].add(f"*{path.suffix}" if path.suffix else path.name)
        elif made and inputs is None and earlier and all(use.sha256 == now for use in earlier):
            self._add(earlier, "if-present")  # an input, which the run wrote back as it was
        elif made or current:
            self._reads_back |= not (by_programs or naming.is_temporary(path))
            self._run.unbound[LeftOut.WRITTEN].add(path.name)
        else:
            place = naming.place(uses[0])
            outside = place.origin in ("home", "machine")
            # It may lie on another node only.
            if not unchanged and not (now is None and outside and len({use.sha256 for use in uses} - {""}) == 1):
                raise self._changed(path.name if outside else place.path)
            self._add(uses, "if-present" if naming.in_cache(path) or (outside and by_programs) else "always")
            if not any(use.kind == "module" for use in uses) and now:
                self._inputs[name] = now
                self._run.headers |= {name} if any(use.has(Mark.PROGRAM) for use in uses) else set()
        return inputs if inputs and current and not made else {}

    def _behind_kernel(self, uses: list[Use], digest: str, cache: str) -> dict[str, str]:
        """The headers that a cached kernel was compiled from. A JIT's key leaves some out, such as CUTLASS's."""
        path = Path(uses[0].path)
        if path.suffix not in (".cubin", ".so") or not any(path.parent.glob("*.cu")):
            return {}
        if (inputs := products.inputs_of(str(path), digest)) is None:
            if all(int(use.changed_ns) >= self._run.began for use in uses):
                self._kernels[str(path)] = digest
            return {}
        # Checkouts may share a cache, and a header that the JIT reads itself is in its key.
        modules = ((Path(e[0]).parents, e[2]) for e in self._run.events["module"] if len(e) > 2 and e[2])
        tops = {up[min(name.count("."), len(up) - 1)] for up, name in modules if PACKAGE not in up}
        keyed = {use.path for event in self._run.events["file"] if not (use := Use("file", *event)).has(Mark.PROGRAM)}
        found = {}
        for name, then in inputs.items():
            ours = self._run.naming.in_project(Path(name)) or not tops.isdisjoint(Path(name).parents)
            if ours and name not in keyed and (now := sha256_if_there(name)):
                if now != then:
                    raise CodeChanged(
                        f"a kernel in the cache {cache} was compiled before {os.path.basename(name)} changed, "
                        "so empty that cache and measure again"
                    )
                found[name] = then
        return found

    def _add(self, uses: list[Use], check: FileCheck) -> None:
        best = max(uses, key=lambda use: (bool(use.module), use.has(Mark.ON_PATH), bool(use.relative)))
        path, place = Path(best.path), self._run.naming.place(best)
        reached_by = self._run.naming.reached_by(best, place)
        # An option that names the whole checkout is not how the subject found its own modules.
        own = best.module and self._run.options.way_to(Path(self._run.spec.file))
        by_option = None if check == "guard" or own else self._run.by_option(path)
        if check == "guard":
            uses = [use for use in uses if use.has(Mark.MAPPED)]
            if self._run.naming.is_temporary(path):  # so only its name can be known again
                place, reached_by = Place(origin="machine", path=f"#/{path.name}"), None
        self._run.bound[best.path] = [
            SourceFile(
                origin=place.origin,
                path=encodable(place.path),
                sha256=use.sha256,
                module=best.module or None,
                on_import_path=best.has(Mark.ON_PATH) or best.has(Mark.BEHIND_PATH),
                reached_by=reached_by and encodable(reached_by),
                by_option=by_option,
                check=check,
                image_sha256=(check == "guard" and use.image_sha256) or None,
            )
            for use in uses
            if use.sha256
        ]
        if not self._run.bound[best.path]:
            self._run.unbound[LeftOut.WRITTEN].add(path.name)

    def _through_links(self) -> Iterator[SourceFile]:
        """A file that it reached by resolving a link is bound by the link's name too, which may be retargeted."""
        for (name,) in self._run.events["link"]:
            target = os.path.realpath(name)
            if name in self._run.made or self._run.naming.folder.is_relative_to(target):
                continue
            for path, file in self._run.compared():
                if path.is_relative_to(target) and str(other := name / path.relative_to(target)) not in self._run.bound:
                    inside = self._run.naming.in_project(other)
                    place = self._run.naming.place(Use("file", str(other), "")) if inside else fixed_place(other)
                    yield _copy(file, place, file.check if inside and file.origin == "subject" else "if-present")

    def _spelt_out(self) -> Iterator[SourceFile]:
        """A file of the project whose absolute path a bound file holds is read there from any other checkout too."""
        texts = {self._run.spec.file, *(str(path) for path, file in self._run.compared() if file.check == "always")}
        small = (name for name in texts if os.path.isfile(name) and os.path.getsize(name) <= _LARGEST_TEXT)
        spelt = {
            Path(os.fsdecode(found))
            for text in map(sources.content, small)
            if b"\0" not in text  # a binary holds the paths of its sources, and does not read them
            for found in _QUOTED_PATH.findall(text)
        }
        spelt = set(filter(self._run.naming.in_project, spelt))
        for path, file in self._run.compared():
            if file.origin == "subject" and not spelt.isdisjoint((path, *path.parents)):
                yield _copy(file, fixed_place(path), "if-present")

    def _name_unimported(self, used: Collection[str]) -> None:
        """An import in a branch that no case took."""
        for name, module in {(event[0], event[2]) for event in self._run.events["module"] if len(event) > 2}:
            path = Path(name)
            if name != self._run.spec.file and not self._run.naming.in_project(path):
                continue
            package = module if path.name == "__init__.py" else module.rpartition(".")[0]
            top = path.parents[min(package.count(".") + bool(package), len(path.parents) - 1)]
            folders = list(dict.fromkeys(map(str, (self._run.naming.folder, top, self._run.spec.base))))
            for imported in sources.imports(sources.content(name), package):
                found = find_module(imported.removeprefix("_subject_package."), folders)
                if (
                    found
                    and str(found) not in used
                    and str(found) != self._run.spec.file
                    and home(str(found)) == "local"
                ):
                    self._run.unbound[LeftOut.NOT_IMPORTED].add(imported.removeprefix("_subject_package."))

    def _remember_products(self) -> None:
        for name, kernel in self._kernels.items() if self._run.headers else ():
            products.remember(name, kernel, {header: self._inputs[header] for header in self._run.headers})
        for (name,) in self._run.events["made"]:
            kept = any(file.check != "guard" for file in self._run.bound.get(name, ()))
            lasting = not self._run.naming.keyed_cache(Path(name)) and not self._run.naming.is_temporary(Path(name))
            if name in self._run.made and lasting and not kept and (digest := sha256_if_there(name)):
                products.remember(name, digest, self._inputs)

    def _libraries(self) -> tuple[Library, ...]:
        installations, tags = Installations(), {}
        copies: dict[tuple[str, str, str], list[LibraryUse]] = defaultdict(list)
        for use in (LibraryUse("library", *event) for event in self._run.events["library"]):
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
        if not self._run.naming.in_project(site) or any(Mark.ON_PATH in use.marks.split() for use in uses):
            return None
        return encodable(os.path.relpath(site, self._run.naming.folder)) if any(use.module for use in uses) else None

    def _variables(self) -> Iterator[Variable]:
        values: dict[str, list[str | None]] = defaultdict(list)
        for kind in ("variable", "assigned"):
            for name, *value in self._run.events[kind]:
                if kind == "variable" or name in values:
                    values[name].append(value[0] if value else None)
        for name, (given, *others) in sorted(values.items()):
            yield Variable(name=name, value=given, set_to=tuple(dict.fromkeys(v for v in others if v != given)))


def _copy(file: SourceFile, place: Place, check: FileCheck) -> SourceFile:
    return SourceFile(origin=place.origin, path=encodable(place.path), sha256=file.sha256, check=check)


def _unbound(reason: str, names: set[str]) -> Unbound:
    # Shared objects first: they are what a reader looks for.
    ordered = sorted(names, key=lambda name: (".so" not in name, name))
    more = [f"{len(ordered) - _MOST_NAMES} more"] * (len(ordered) > _MOST_NAMES)
    return Unbound(reason=reason, names=(*map(scrub, ordered[:_MOST_NAMES]), *more))
