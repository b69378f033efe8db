"""Runs in a rank, and notes everything that the subject uses, at the moment that it does."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from epgate.harness.provenance.attribution import Attribution, on_gpu
from epgate.harness.provenance.events import Journal, LeftOut
from epgate.harness.provenance.file_tracer import FileTracer
from epgate.harness.provenance.module_tracer import ModuleTracer
from epgate.harness.provenance.program_tracer import ProgramTracer
from epgate.harness.provenance.value_tracer import ValueTracer
from epgate.harness.provenance.variable_tracer import VariableTracer
from epgate.harness.provenance.variables import ORDERING


class Tracer:
    """Make one before the subject is loaded. It stays in place for the life of the process."""

    def __init__(self) -> None:
        journal, who = self._journal, self._who = Journal(), Attribution()
        self._variables = VariableTracer(journal.note, who.for_subject)
        self._files = FileTracer(journal, who, self._variables)
        self._modules = ModuleTracer(journal, who, self._variables, self._files)
        self._programs = ProgramTracer(journal, who, self._variables, self._files)
        self._values = ValueTracer(journal, who)
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._files.on_open,
            "os.listdir": self._files.on_list,
            "os.scandir": self._files.on_list,
            "glob.glob/2": self._files.on_glob,
            "pathlib.Path.glob": self._files.on_path_glob,
            "pathlib.Path.rglob": self._files.on_path_rglob,
            "os.rename": self._files.on_rename,
            "os.link": self._files.on_rename,
            "ctypes.dlopen": self._files.on_dlopen,
            "import": self._modules.on_import,
            "subprocess.Popen": self._programs.on_spawn,
            "os.fork": self._programs.on_fork,
            "os.system": self._programs.on_system,
            "socket.connect": lambda *_: journal.note("unbound", LeftOut.NETWORK, "sockets"),
        }
        sys.meta_path.insert(0, self)
        sys.addaudithook(self._audit)

    def drain(self) -> list[Any]:
        """The events since the last call: see `events`."""
        if self._who.subject:
            with self._who.unobserved():
                self._variables.ask_all(ORDERING if on_gpu() else ())
                self._modules.adopt()
                self._files.note_objects()
                self._programs.note_calls()
                self._files.note_writes()
                self._values.note_values()
        return self._journal.take()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        """Never finds anything; it only learns who asked for what."""
        with self._who.unobserved():
            self._modules.on_lookup(name, path)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if (handler := self._handlers.get(event)) and self._who.for_subject():
            # What cannot be looked at cannot be opened either, and the subject is about to be told so.
            with self._who.unobserved(), suppress(OSError, ValueError):
                handler(*args)
        elif event == "epgate.load" and not self._who.subject:
            with self._who.unobserved():
                self._who.subject = args[0]
                self._journal.note("began", str(self._journal.began))
                for part in (self._variables, self._files, self._programs):
                    part.subject_loads()
