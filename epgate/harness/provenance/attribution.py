"""Tells the subject's doings in a rank from the harness's."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from epgate.harness.provenance.places import LOADERS, home, site_of

_HERE = os.path.dirname(__file__)
LOADER = os.path.join(_HERE, "spec.py")  # the file that imports a subject


class Attribution:
    def __init__(self) -> None:
        self.subject = ""  # its file, once it has begun to load
        self.read: set[str] = set()  # the files bound so far
        self.packages: set[str] = set()  # the top-level folders and files of the libraries bound so far
        self.named: set[str] = set()  # modules that bound code names, and that are not bound yet
        self.modules: set[str] = set()  # the names of the bound files that are modules
        self.spoken: set[str] = set()  # every module that those name or import
        self._thread = threading.local()

    def is_bound(self, file: str) -> bool:
        return file in self.read or package_of(file) in self.packages

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """The tracer reads files too. Other threads are still watched meanwhile."""
        before, self._thread.busy = getattr(self._thread, "busy", False), True
        try:
            yield
        finally:
            self._thread.busy = before

    def for_subject(self) -> bool:
        """Whether the subject's code, and not the harness's, is the innermost on the stack."""
        if not self.subject or getattr(self._thread, "busy", False):
            return False
        with self.unobserved():
            frame: FrameType | None = sys._getframe(1)
            in_triton = False
            while frame is not None:
                file = frame.f_code.co_filename
                where = home(file)
                if where == "local" or (where == "library" and package_of(file) in self.packages):
                    if in_triton:  # torch may have imported it, but it is compiling the subject's kernels
                        self.named.add("triton")
                    return True
                in_triton |= where == "library" and "/triton/" in file
                if where == "harness" and (not file.startswith(_HERE) or frame.f_code.co_name in LOADERS):
                    return file == LOADER
                frame = frame.f_back
        return True  # a thread that the subject handed a library's function to


def package_of(path: str) -> str | None:
    """The top-level folder or file of the installed library that holds this file."""
    site = site_of(path) if home(path) == "library" else None
    return site and os.path.join(site, path[len(site) + 1 :].split(os.sep)[0])


def on_gpu() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def is_within(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame, _ in zip(_frames(), range(2), strict=False))


def first_outside_stdlib() -> str:
    return next((file for frame in _frames() if home(file := frame.f_code.co_filename) != "stdlib"), "")


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_HERE):
            yield frame
        frame = frame.f_back
