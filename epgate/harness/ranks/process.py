"""Linux process controls. Elsewhere each is a no-op, and the gates run with less protection."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_M_PERTURB = -6


def _libc(function: str, *args: int) -> None:
    if sys.platform == "linux" and (call := getattr(ctypes.CDLL(None), function, None)):
        call(*(ctypes.c_long(arg) for arg in args))


def end_with_parent(how: signal.Signals) -> None:
    _libc("prctl", _PR_SET_PDEATHSIG, how, 0, 0, 0)


def adopt_orphans() -> None:
    """Whatever a subject starts stays a descendant of this process, even if it detaches."""
    _libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def poison_allocations() -> None:
    """Have glibc fill new memory with 0xff, a NaN in every float type, so that reading it unwritten shows."""
    _libc("mallopt", _M_PERTURB, 0x100)
