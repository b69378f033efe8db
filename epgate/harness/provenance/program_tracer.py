"""Runs in a rank, and notes what native code and the programs that the subject starts have used."""

import os
import re
import shutil
from typing import Any

from epgate.harness.provenance import interposer, sources
from epgate.harness.provenance.attribution import Attribution
from epgate.harness.provenance.events import Journal, LeftOut, Mark
from epgate.harness.provenance.file_tracer import FileTracer
from epgate.harness.provenance.places import absolute, home
from epgate.harness.provenance.variable_tracer import VariableTracer
from epgate.harness.provenance.variables import BUILDING

_BUILDERS = re.compile(r"(.*-)?(g?make|ninja|cmake|cc|gcc|[cg]\+\+|clang(\+\+)?|nvcc)(-[\d.]+)?")
_SHELLS = re.compile(r"(ba|da|z)?sh|test|\[|cat")


class ProgramTracer:
    def __init__(self, journal: Journal, who: Attribution, variables: VariableTracer, files: FileTracer) -> None:
        self._journal, self._who, self._variables, self._files = journal, who, variables, files
        self._interposer = interposer.Interposer()

    def subject_loads(self) -> None:
        list(self._interposer.calls())  # so far only the harness has run
        if not self._interposer.active:
            self._journal.note("unbound", LeftOut.NATIVE, "a C compiler on Linux")

    def note_calls(self) -> None:
        for call in self._interposer.calls():
            self._native(call)

    def on_spawn(self, program: Any, arguments: Any, folder: Any, environment: Any) -> None:
        if isinstance(environment, dict):
            self._interposer.follow(environment)
        followed = environment is None or environment is os.environ or isinstance(environment, dict)
        words = [arguments] if isinstance(arguments, str | bytes | os.PathLike) else arguments
        self._command([word for each in words for word in sources.words(os.fsdecode(each))], os.fsdecode(folder or "."))
        if not followed or _is_static(program):
            self._journal.note("unbound", LeftOut.UNTRACED, os.path.basename(os.fsdecode(program)))

    def on_fork(self) -> None:
        self._journal.note("unbound", LeftOut.PROGRAMS, "a forked process")

    def on_system(self, command: Any) -> None:
        self._command(os.fsdecode(command).split(), ".")

    def _command(self, words: list[str], folder: str) -> None:
        """A compiler's command line names its sources, which is all that is known of it without the interposer."""
        pairs = list(zip(["", *words], words, strict=False))
        for before, word in pairs:
            if before == "-I" or (word.startswith("-I") and word != "-I"):
                self._files.include_folders[os.path.join(folder, word.removeprefix("-I"))] = None
        for before, word in pairs:
            if before == "-o":
                self._files.wrote(os.path.join(folder, word))
            elif word.endswith(sources.NATIVE):
                self._files.use(os.path.join(folder, word), Mark.PROGRAM)

    def _native(self, call: interposer.NativeCall) -> None:
        if call.kind == "e":
            asker = interposer.object_at(call.caller)
            if asker and not call.program and self._who.is_bound(absolute(asker)):
                self._variables.ask(call.target)
            return
        if call.program.startswith("git"):  # it reads the whole checkout to say which commit this is
            self._journal.note("unbound", LeftOut.UNTRACED, "git")
            return
        if call.kind == "m" and call.program:
            self._files.unfound(call.target, header=not _SHELLS.fullmatch(call.program))
            return
        folder, _, relative = call.target.partition("//")
        path = absolute(call.target)
        if call.kind == "w":
            self._files.wrote(path)
        elif call.kind == "m":
            # A C++ stream opens through the standard library, which does not say for whom.
            beside = path.startswith(os.path.dirname(self._who.subject) + os.sep)
            if beside or ((asker := interposer.object_at(call.caller)) and absolute(asker) in self._who.read):
                self._files.missing(relative if relative and folder == os.getcwd() else path)
        elif not call.program:
            self._files.use(
                path, state=call.state, relative=relative if folder == self._files.working_directory else ""
            )
        elif call.kind == "x":
            self._journal.note("started", path)
            self._journal.note("unbound", LeftOut.PROGRAMS, call.program)
            self._variables.ask_all(BUILDING if _BUILDERS.fullmatch(call.program) else ())
            if home(path) == "local":
                self._files.use(path, Mark.PROGRAM, state=call.state)
        else:
            self._files.use(path, Mark.PROGRAM, *([Mark.DEPENDENCY] if call.kind == "s" else []), state=call.state)
            if call.kind == "r" and path in self._who.read:
                self._build_file(call.program, path)

    def _build_file(self, program: str, path: str) -> None:
        """What a compiler would have been told, had the build not been up to date."""
        if program.endswith("make") or path.endswith(".ninja"):
            self._files.include_folders |= dict.fromkeys(sources.include_folders(path))
        if program.endswith("make"):
            self._variables.ask_all(sources.make_variables(path))
            for pattern in sources.wildcards(path):
                self._files.matched(os.path.dirname(path), pattern)


def _is_static(program: Any) -> bool:
    """Nothing can be preloaded into a program that names no dynamic linker."""
    with open(shutil.which(os.fsdecode(program)) or os.devnull, "rb") as file:
        start = file.read(4096)
    return start.startswith(b"\x7fELF") and b"/ld-" not in start
