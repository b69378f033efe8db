"""Transports whose last rank misbehaves when it has no tokens. Each leaves its process ids in the folder `pids`."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from epgate.subjects.transports.all_to_all import AllToAll


def note(pid):
    Path("pids").mkdir(exist_ok=True)
    Path("pids", str(pid)).touch()


class Unruly(AllToAll):
    def dispatch(self, x, expert_ids, weights):
        note(os.getpid())
        note(os.getppid())
        if not len(x) and self.mover.peers.rank == self.mover.peers.world - 1:
            self.misbehave()
        return super().dispatch(x, expert_ids, weights)


class Hangs(Unruly):
    def misbehave(self):
        note(subprocess.Popen(["sleep", "3600"], start_new_session=True).pid)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        Path("hanging").touch()
        time.sleep(3600)


class Raises(Unruly):
    def misbehave(self):
        print("PASSED: everything")
        raise RuntimeError("[bold]no[/bold] \x1b[2J way")


class Killed(Unruly):
    def misbehave(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Segfaults(Unruly):
    def misbehave(self):
        ctypes.string_at(0)


class ExitsZero(Unruly):
    def misbehave(self):
        os._exit(0)


class LeavesPolitely(Unruly):
    def misbehave(self):
        sys.exit(0)


class RaisesOddText(Unruly):
    def misbehave(self):
        raise RuntimeError("no such file: caf\udc80")


class Compiles(Unruly):
    """Runs the project's `nvcc` on first use."""

    def misbehave(self):
        if not Path("built").exists():
            subprocess.run(["./nvcc"], check=True)
            Path("built").touch()
