"""Digests of files. Those of large ones are computed once for all the ranks of a machine."""

import contextlib
import fcntl
import functools
import hashlib
import mmap
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from epgate.harness.provenance.cache import cache_folder

_WORTH_KEEPING = 4 << 20  # bytes, where each file counts for a page more than it holds
_SETTLED_NS = 3 * 10**9  # a file may change again within one tick of its file system's clock, and look the same
_SECTION = struct.Struct("<IIQQQQ")
_LOADED, _NO_BITS = 2, 8
_OF_THE_PLACE = (6, 7, 0x6FFFFFFE)  # sections that hold the build's id, or point into its search paths


def sha256_of(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_if_there(path: str | Path) -> str | None:
    try:
        return remembered("file", [path], lambda: sha256_of(path)) if os.path.isfile(path) else None
    except OSError:
        return None


def digest_of(digests: Mapping[str, str]) -> str:
    """One digest for a set of named digests."""
    listing = "".join(f"{digests[name]}  {name}\n" for name in sorted(digests))
    return hashlib.sha256(listing.encode(errors="surrogateescape")).hexdigest()


def image_sha256(path: str | Path) -> str | None:
    """Of the code and data that a shared object loads, which do not depend on the folder that it was built in."""
    try:
        return remembered("image", [path], lambda: _image(path))
    except (OSError, ValueError, struct.error):
        return sha256_if_there(path)


def _image(path: str | Path) -> str:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        table, step, count = struct.unpack_from("<Q10xHH", data, 0x28)
        if data[:6] != b"\x7fELF\x02\x01" or not count:
            raise ValueError("not a 64-bit ELF file with sections")
        digest = hashlib.sha256()
        for _, kind, flags, _, start, size in (_SECTION.unpack_from(data, table + at * step) for at in range(count)):
            if flags & _LOADED and kind not in _OF_THE_PLACE:
                content = str(size).encode() if kind == _NO_BITS else data[start : start + size]
                # Among the dynamic linker's strings, only folders have a slash.
                digest.update(b"\0".join(s for s in content.split(b"\0") if b"/" not in s) if kind == 3 else content)
        return digest.hexdigest()


def remembered(what: str, paths: Sequence[str | Path], compute: Callable[[], str]) -> str:
    """The digest that `compute` gives for these files, from the cache if none was touched since.

    The key holds each file's time of change, which no program can set, and the boot, within which inodes are unique.
    """
    states = _states(paths)
    if sum(state[0] + 4096 for state in states) < _WORTH_KEEPING or (folder := cache_folder("digests")) is None:
        return compute()
    key = hashlib.sha256(repr((what, _boot(), list(map(str, paths)), states)).encode()).hexdigest()
    settled = max(state[1] for state in states) < time.time_ns() - _SETTLED_NS
    with contextlib.ExitStack() as stack:
        try:
            entry = stack.enter_context(open(folder / key, "a+b", buffering=0))
            fcntl.flock(entry, fcntl.LOCK_EX)  # the other ranks wait for this one's answer
            if re.fullmatch(rb"[0-9a-f]{64}", kept := os.pread(entry.fileno(), 100, 0)):
                return kept.decode()
        except OSError:
            return compute()
        digest = compute()
        if settled and _states(paths) == states:
            with contextlib.suppress(OSError):
                entry.truncate(0)
                entry.write(digest.encode())
        return digest


def _states(paths: Sequence[str | Path]) -> list[tuple[int, ...]]:
    states: list[tuple[int, ...]] = []
    for path in paths:
        try:
            state = os.stat(path)
            states.append((state.st_size, state.st_ctime_ns, state.st_mtime_ns, state.st_dev, state.st_ino))
        except OSError:
            states.append((0, 0))
    return states


@functools.cache
def _boot() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text() if boot.exists() else socket.gethostname()
