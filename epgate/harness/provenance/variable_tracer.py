"""Runs in a rank, and notes the environment variables that the subject and its libraries ask for."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from epgate.harness.provenance import variables
from epgate.harness.provenance.events import LeftOut
from epgate.harness.provenance.places import home

_RELAYS = ("os", "posixpath", "_collections_abc", "collections.abc", __name__)
_QUOTED_NAME = re.compile(rb"""["']([A-Z][A-Z0-9]*_[A-Z0-9_]*|[A-Z]{3,})["']""")


class VariableTracer:
    """`note` takes an event. `for_subject` says whether the code that is running does so on the subject's behalf."""

    def __init__(self, note: Callable[..., None], for_subject: Callable[[], bool]) -> None:
        self._note, self._for_subject = note, for_subject
        self._given = dict(os.environ)
        self._at_load = self._given  # with what the harness sets for a rank
        self._asked: set[str] = set()
        self._assigned: set[str] = set()
        self._prefixes: list[str] = []
        self._copying: tuple[int, int] | None = None  # the frame and instruction that is reading all of them
        self._patch(type(os.environ))

    def subject_loads(self) -> None:
        self._at_load = dict(os.environ)
        self.ask_all(variables.STEERING)

    def ask_all(self, names: Iterable[str]) -> None:
        for name in names:
            self.ask(name)

    def ask(self, name: str) -> None:
        if name in self._asked or not name.isprintable() or not name:
            return
        self._asked.add(name)
        if name.endswith("*"):
            self._prefixes.append(name[:-1])
            self._note("variable", name)
            known = {*self._given, *self._at_load, *self._assigned}
            self.ask_all(other for other in known if other.startswith(name[:-1]))
            return
        given = self._given.get(name)
        if given and os.path.isabs(given):
            self._note("location", name, os.path.normpath(given))
        if variables.is_incidental(name):
            self._note("unbound", LeftOut.INCIDENTAL, name)
        elif given and variables.holds_secret(name, given):
            self._note("unbound", LeftOut.SECRET, name)
        else:
            self._value("variable", name, given)
            self._value("assigned", name, self._at_load.get(name))

    def _value(self, kind: str, name: str, value: str | None) -> None:
        shown = variables.recorded(name, value)
        self._note(kind, name, *(() if shown is None else (shown,)))

    def _patch(self, environ: Any) -> None:
        """Every way to read or write `os.environ` and `os.environb` ends in one of these."""
        read, write, remove, names = environ.__getitem__, environ.__setitem__, environ.__delitem__, environ.__iter__
        compiling = compiling_test()

        def on_read(mapping: Any, key: Any) -> Any:
            if not compiling() and isinstance(key, str | bytes) and (name := os.fsdecode(key)) not in self._asked:
                frame = _asker()
                # The standard library asks for paths, locales and the like.
                direct = frame and not _is_stdlib(frame) and self._copying != (id(frame), frame.f_lasti)
                if direct and self._for_subject():
                    self.ask(name)
            return read(mapping, key)

        def on_write(mapping: Any, key: Any, value: Any) -> None:
            write(mapping, key, value)
            if self._for_subject():
                self._assigned.add(name := os.fsdecode(key))
                if name.startswith(tuple(self._prefixes)):
                    self.ask(name)
                self._value("assigned", name, text := os.fsdecode(value))
                if os.path.isabs(text) and name not in self._given:
                    self._note("location", name, os.path.normpath(text))

        def on_remove(mapping: Any, key: Any) -> None:
            remove(mapping, key)
            if self._for_subject():
                self._value("assigned", os.fsdecode(key), None)

        def on_names(mapping: Any) -> Any:
            for key in names(mapping):
                if frame := _asker():
                    first = self._copying != (id(frame), frame.f_lasti)
                    self._copying = id(frame), frame.f_lasti
                    if first and not _is_stdlib(frame) and self._for_subject():
                        self._read_whole(frame.f_code.co_filename)
                yield key

        environ.__getitem__, environ.__setitem__, environ.__delitem__ = on_read, on_write, on_remove
        environ.__iter__ = on_names

    def _read_whole(self, file: str) -> None:
        """What it then takes from its copy cannot be seen, but the subject's own source spells the names."""
        self._note("unbound", LeftOut.WHOLE_ENVIRONMENT, os.path.basename(file))
        if home(file) == "local" and os.path.isfile(file):
            found = (name.decode() for name in _QUOTED_NAME.findall(Path(file).read_bytes()))
            self.ask_all(name + "*" * name.endswith("_") for name in found)


def compiling_test() -> Callable[[], bool]:
    """A function that torch.compile takes to be true, so that it steps over a hook and keeps its graph whole."""
    return getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", bool)


def _asker() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") in _RELAYS:
        frame = frame.f_back
    return frame


def _is_stdlib(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names and (
        home(frame.f_code.co_filename) == "stdlib"
    )
