"""Sees what native code and started programs read, through a small library that is preloaded into the ranks."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

from epgate.harness.provenance.cache import cache_folder

LOG_VARIABLE = "EPGATE_TRACE"
NAME = "epgate-interposer"

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE")
_FIELDS = 5


class NativeCall(NamedTuple):
    """One record of the log."""

    kind: str  # r read, w wrote, m found missing, s a build tool looked at, x started, e asked for a variable
    program: str  # empty for the rank itself
    caller: int  # an address in the rank
    target: str  # a variable's name, or a path; a relative one follows its folder and two slashes
    state: tuple[int, ...]  # the file's size and time of change, at that moment


def preloading(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment for a process that will fork ranks. It is unchanged where the library cannot be built."""
    changed = {name: value for name, value in environment.items() if name != LOG_VARIABLE}
    if library := _built():
        _add(changed, library)
    return changed


def _add(environment: MutableMapping[str, str], library: str) -> None:
    # Last, because sanitizers and allocators insist on being first.
    if library not in (others := environment.get("LD_PRELOAD", "")):
        environment["LD_PRELOAD"] = f"{others}:{library}".lstrip(":")


def _built() -> str | None:
    if sys.platform != "linux" or (folder := cache_folder("interposer")) is None:
        return None
    key = hashlib.sha256(_SOURCE.read_bytes() + repr((_FLAGS, platform.machine(), platform.libc_ver())).encode())
    target = folder / f"{NAME}-{key.hexdigest()[:16]}.so"
    if {" ", ":"} & set(str(target)):  # LD_PRELOAD has no way to quote them
        return None
    draft = folder / f".{secrets.token_hex(8)}.tmp"
    try:
        if not target.exists():
            search = os.pathsep.join([os.defpath, os.environ.get("PATH", "")])
            compiler = next(filter(None, (shutil.which(name, path=search) for name in ("cc", "gcc", "clang"))), "cc")
            command = [compiler, *_FLAGS, str(_SOURCE), "-o", str(draft), "-ldl"]
            subprocess.run(command, env={"PATH": search}, check=True, capture_output=True, timeout=120)
            draft.replace(target)
        ctypes.CDLL(str(target))  # the folder may forbid it
    except (OSError, subprocess.SubprocessError):
        with contextlib.suppress(OSError):
            draft.unlink()
        return None
    return str(target)


class Interposer:
    """A rank's end of the log. It is in memory, so a rank that is killed leaves nothing behind."""

    def __init__(self) -> None:
        self._read = 0
        self._library = next((path for path in os.environ.get("LD_PRELOAD", "").split(":") if NAME in path), "")
        self.active = False
        if start := getattr(ctypes.CDLL(None), "epgate_trace", None):
            self._log = os.memfd_create(NAME)
            self._path = f"/proc/{os.getpid()}/fd/{self._log}"
            self.active = bool(
                start(self._path.encode(), ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p))
            )
        self.follow(os.environ)

    def follow(self, environment: Any) -> None:
        """Have a program that is started with this environment report here too."""
        if self.active:
            _add(environment, self._library)
            environment[LOG_VARIABLE] = self._path

    def calls(self) -> Iterator[NativeCall]:
        """Those since the last time."""
        if not self.active or (size := os.fstat(self._log).st_size) == self._read:
            return
        fields = os.pread(self._log, size - self._read, self._read).split(b"\0")[:-1]
        del fields[len(fields) - len(fields) % _FIELDS :]
        self._read += sum(map(len, fields)) + len(fields)
        for record in dict.fromkeys(zip(*[iter(fields)] * _FIELDS, strict=True)):
            kind, program, caller, target, state = map(os.fsdecode, record)
            yield NativeCall(kind, program, int(caller, 16), target, tuple(map(int, state.split())))


@functools.cache
def object_at(address: int) -> str:
    """The shared object that holds this address."""
    info = (ctypes.c_void_p * 4)()  # a Dl_info, which begins with the file's name
    found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
    return os.fsdecode(ctypes.string_at(info[0])) if found and info[0] else ""
