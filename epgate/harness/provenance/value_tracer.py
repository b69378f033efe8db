"""Runs in a rank, and notes the data in the subject's modules, and in the modules of libraries that it names."""

import json
import os
import sys
import time
from types import FunctionType
from typing import Any

from epgate.harness.provenance import values
from epgate.harness.provenance.attribution import Attribution, package_of
from epgate.harness.provenance.events import Journal, LeftOut
from epgate.harness.provenance.places import absolute

_SHARE = 50  # a look that took some time is not repeated for this many times as long
_FREE_SECONDS = 0.001


class ValueTracer:
    def __init__(self, journal: Journal, who: Attribution) -> None:
        self._journal, self._who = journal, who
        self._watched: dict[str, tuple[str, dict[str, Any]]] = {}  # by path: the module's name and namespace
        self._known = (0, 0, 0)
        self._next_look = 0.0
        self._owed = 0  # looks that are taken whatever they cost

    def note_values(self) -> None:
        """Looks again and again, since only what never changed in a run can be required of a trainer."""
        known = len(sys.modules), len(self._who.read), len(self._who.spoken)
        if known != self._known:
            self._known, before = known, len(self._watched)
            self._watch()
            if len(self._watched) > before:
                self._owed = 2  # as it was imported, and after it has run
        if not self._owed and time.monotonic() < self._next_look:
            return
        self._owed = max(self._owed - 1, 0)
        began = time.thread_time()
        for path, (name, namespace) in self._watched.items():
            self._journal.note("values", path, name, json.dumps(values.digests(namespace), sort_keys=True))
            for kernel, value in list(namespace.items()):
                if values.is_autotuned(value):
                    self._journal.note("unbound", LeftOut.AUTOTUNED, kernel)
        self._next_look = time.monotonic() + _SHARE * (time.thread_time() - began - _FREE_SECONDS)

    def _watch(self) -> None:
        for name, module in list(sys.modules.items()):
            namespace = values.own_attributes(module) if name in self._who.modules else {}
            if isinstance(path := namespace.get("__file__"), str) and absolute(path) in self._who.read:
                self._watched.setdefault(absolute(path), (name, namespace))
        for name in list(self._who.spoken):
            if namespace := self._watch_library(name):
                # A package's classes and functions are defined in modules that the subject does not name.
                exported = (v for v in list(namespace.values()) if type(v) is FunctionType or issubclass(type(v), type))
                for home in {str(value.__module__) for value in exported}:
                    if home.startswith(f"{name}."):
                        self._watch_library(home)

    def _watch_library(self, name: str) -> dict[str, Any]:
        namespace = values.own_attributes(sys.modules.get(name))
        path = namespace.get("__file__")
        if not (isinstance(path, str) and path.endswith(".py") and package_of(path) in self._who.packages):
            return {}
        self._watched.setdefault(os.path.abspath(path), (name, namespace))
        return namespace
