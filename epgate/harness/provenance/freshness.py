"""Whether a receipt describes the code as it is now. Nothing is imported to find out."""

import functools
import os
import sys
from collections.abc import Collection
from pathlib import Path

from epgate.harness.inputs.models import DEFAULT_MODEL
from epgate.harness.provenance import libraries
from epgate.harness.provenance.code import suite_digest
from epgate.harness.provenance.places import PACKAGE, find_module, module_files, sha256_if_there
from epgate.harness.provenance.spec import SubjectSpec
from epgate.receipts.requirement import Evidence
from epgate.receipts.schema import Code, Receipt, SourceFile
from epgate.subjects.registry import BUILT_IN


class Checkout:
    """One subject's code on this machine."""

    def __init__(
        self, spec: SubjectSpec, suites: Collection[str] = (), *, package: Path = PACKAGE, running: bool = False
    ) -> None:
        """`running`: this process is about to use the subject, so nothing may be left unchecked."""
        self._spec, self._package, self._running = spec, package, running
        self._own = Path(spec.file)
        if self._own.is_relative_to(PACKAGE):
            self._own = package / self._own.relative_to(PACKAGE)
        self._suites = {suite_digest(), *suites}
        self._compare = functools.cache(self._differences)
        self._digest = functools.cache(sha256_if_there)
        self._library = functools.cache(libraries.installed)

    def is_about(self, receipt: Receipt) -> bool:
        """The same class in a file of the same name, wherever that was and however it was named to `run`."""
        subject = receipt.subject
        if self._spec.built_in and subject.name in BUILT_IN:
            return subject.name == self._spec.name
        return subject.code.entry == self._spec.entry and os.path.basename(subject.code.files[0].path) == self._own.name

    def evidence(self, source: str, receipt: Receipt) -> Evidence:
        stale, unchecked = self._compare(receipt.subject.code)
        if stale is None and receipt.suite not in self._suites:
            stale = f"it was measured by another version of the gates (suite {receipt.suite})"
        setting, default = receipt.setting, DEFAULT_MODEL.experts
        rounded = setting.model is None and setting.geometry.experts == -(-default // setting.world) * setting.world
        return Evidence(source, receipt, stale, unchecked, nominal_experts=default if rounded else None)

    def _differences(self, code: Code) -> tuple[str | None, tuple[str, ...]]:
        own, *others = code.files
        if code.entry != self._spec.entry or self._digest(self._own) != own.sha256:
            return f"{self._own.name} has changed", ()
        paths = {self._own}
        for file in others:
            path = self._locate(file)
            if path is None or self._digest(path) is None:
                where = "is not on Python's import path" if file.origin == "path" else "is gone"
                return f"{file.path} {where}", ()
            if self._digest(path) != file.sha256:
                return f"{file.path} has changed", ()
            loaded = self._running and getattr(sys.modules.get(file.module or ""), "__file__", None)
            if loaded and self._digest(Path(loaded)) != file.sha256:
                return f"this process imported {file.module} from another file than {file.path}", ()
            paths.add(path)
        for place in code.lookups:
            for path in module_files(Path(os.path.normpath(self._own.parent / place.path)))[:1]:
                if path not in paths:
                    return f"{os.path.relpath(path, self._own.parent)} is new, and would be imported", ()
        for name in code.absent if self._running else ():
            if find_module(name, sys.path):
                return f"it was measured without {name}, which it would import here", ()
        unchecked = []
        for library in code.libraries:
            here = self._library(library.name, library.version)
            if here is None and self._running:
                return f"{library.name} {library.version} is not installed here", ()
            if here is None:
                unchecked.append(f"{library.name} {library.version} is not installed here, so it was not checked here")
            elif here.version != library.version:
                return f"{library.name} was {library.version} and is {here.version} here", ()
            elif here.sha256 != library.sha256:
                return f"the files of {library.name} {library.version} differ here", ()
        return None, tuple(unchecked)

    def _locate(self, file: SourceFile) -> Path | None:
        if file.origin != "path":
            folder = self._package if file.origin == "epgate" else self._own.parent
            return Path(os.path.normpath(folder / file.path))
        entries = [str(self._own.parent), self._spec.base, *sys.path, *map(str, self._own.parents)]
        if file.module and (found := find_module(file.module, entries)):
            return found
        return next((path for entry in entries if (path := Path(entry, file.path)).is_file()), None)
