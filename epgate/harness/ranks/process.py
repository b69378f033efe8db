"""Linux process controls. Elsewhere each is a no-op, and the gates run with less protection."""

import contextlib
import ctypes
import os
import signal
import sys
import time

import psutil

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_PERTURB = -1, -3, -6


def _libc(function: str, *args: int) -> None:
    if sys.platform == "linux" and (call := getattr(ctypes.CDLL(None), function, None)):
        call(*(ctypes.c_long(arg) for arg in args))


def end_with_parent(how: signal.Signals) -> None:
    _libc("prctl", _PR_SET_PDEATHSIG, how, 0, 0, 0)


def adopt_orphans() -> None:
    """Keeps whatever a subject starts a descendant of this process, even if it detaches."""
    _libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_descendants() -> None:
    end = time.monotonic() + 30
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < end:
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()
        time.sleep(0.005)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def run_in_long_turns() -> None:
    """Has a waking rank let the running one finish. With more ranks than cores, gloo spins much less."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def keep_to_one_core(rank: int, ranks: int) -> None:
    """Pins a rank where ranks far outnumber cores, so that its threads wake each other cheaply."""
    if sys.platform == "linux" and ranks >= 2 * len(cores := sorted(os.sched_getaffinity(0))):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, {cores[rank % len(cores)]})


def poison_allocations() -> None:
    """Have glibc fill new memory with 0xff, a NaN in every float type, so that reading it unwritten shows."""
    _libc("mallopt", _M_PERTURB, 0x100)
    # Filling touches every page, so keep freed ones and do not fault them in again.
    _libc("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _libc("mallopt", _M_TRIM_THRESHOLD, 32 << 20)
