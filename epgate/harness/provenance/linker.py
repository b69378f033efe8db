"""The shared objects that this process has loaded."""

import ctypes
import os
from pathlib import Path
from typing import Any

from epgate.harness.provenance.places import absolute


class _Object(ctypes.Structure):
    """The start of glibc's `dl_phdr_info`."""

    _fields_ = [
        ("address", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("headers", ctypes.c_void_p),
        ("header_count", ctypes.c_uint16),
        ("loads", ctypes.c_ulonglong),
    ]


class Linker:
    """Asks the dynamic linker, which also knows the objects that were linked, preloaded or opened by C code."""

    def __init__(self) -> None:
        # PyDLL keeps the GIL: a callback that waited for it under the linker's lock could deadlock with an import.
        self._iterate = getattr(ctypes.PyDLL(None), "dl_iterate_phdr", None)
        self._callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Object), ctypes.c_size_t, ctypes.c_void_p)(
            self._visit
        )
        self._loads = self._latest = -1
        self._known: set[bytes] = set()
        self._found: set[bytes] = set()

    def new(self) -> list[str]:
        """The paths of those that were loaded since the last call."""
        if self._iterate is not None:
            self._iterate(self._callback, None)
        self._loads = self._latest
        new, self._found = self._found - self._known, set()
        self._known |= new
        return [absolute(os.fsdecode(name)) for name in sorted(new) if b"/" in name]

    def _visit(self, info: Any, size: int, data: int) -> int:
        self._latest = info.contents.loads
        if self._latest == self._loads:
            return 1  # nothing was loaded since the last look
        self._found.add(info.contents.name or b"")
        return 0


def replaced_objects() -> set[str]:
    """The real paths of loaded files that have since been removed or replaced."""
    maps = Path("/proc/self/maps")
    lines = os.fsdecode(maps.read_bytes()).split("\n") if maps.exists() else []
    return {line.split(None, 5)[5].removesuffix(" (deleted)") for line in lines if line.endswith(" (deleted)")}
