"""The fork server. It imports torch once, forks ranks from itself and relays their messages.

It starts without the signing key, and never imports a subject or touches a GPU. When its supervisor goes, for
any reason, it ends every process below it.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import selectors
import signal
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from epgate.harness.errors import Exit
from epgate.harness.ranks import launched, process, worker
from epgate.harness.ranks.channel import Channel, Closed, Message

_TAIL_BYTES = 1500
_STACK_SECONDS = 0.5


@dataclass
class Child:
    pid: int
    channel: Channel
    log: Path
    stack: Path
    ended: bool = False


class Host:
    def __init__(self, supervisor: Channel, scratch: Path) -> None:
        self.supervisor, self.scratch = supervisor, scratch
        self.children: dict[int, Child] = {}
        self.selector = selectors.DefaultSelector()
        self.selector.register(supervisor, selectors.EVENT_READ)

    def serve(self) -> int:
        while True:
            for key, _ in self.selector.select(0.05):
                if key.fileobj is not self.supervisor:
                    self._relay(key.data)
                    continue
                for order in self.supervisor.read():
                    if order["op"] == "exit":
                        return int(order["code"])
                    getattr(self, order["op"])(order)
            self._reap()

    def spawn(self, order: Message) -> None:
        for module in order["preload"]:
            importlib.import_module(module)
        gc.freeze()  # the ranks then share these pages
        for rank in order["ranks"]:
            ours, theirs = socket.socketpair()
            log, stack = (self.scratch / f"{rank}.{suffix}" for suffix in ("log", "stack"))
            log.write_bytes(b"")
            stack.write_bytes(b"")
            if not (pid := os.fork()):
                ours.close()
                self._become_rank(Channel(theirs), rank, log, stack)
            theirs.close()
            self.children[rank] = Child(pid, Channel(ours), log, stack)
            self.selector.register(self.children[rank].channel, selectors.EVENT_READ, rank)

    def tell(self, order: Message) -> None:
        for child in self.children.values():
            with contextlib.suppress(Closed):  # its end is reported by `_reap`
                child.channel.send(order["message"])

    def stacks(self, order: Message) -> None:
        waiting = {rank: self.children[rank] for rank in order["ranks"] if rank in self.children}
        living = [child for child in waiting.values() if not child.ended]
        for child in living:
            os.kill(child.pid, signal.SIGUSR2)
        end = time.monotonic() + _STACK_SECONDS + 0.05 * len(living)
        while time.monotonic() < end and not all(child.stack.stat().st_size for child in living):
            time.sleep(0.01)
        time.sleep(0.02)
        found = {rank: {"stack": _text(child.stack, 0), "log": _tail(child.log)} for rank, child in waiting.items()}
        self.supervisor.send({"answer": found})

    def cpu_seconds(self, order: Message) -> None:
        total = 0.0
        for descendant in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += sum(descendant.cpu_times()[:2])
        self.supervisor.send({"answer": total})

    def stop(self, order: Message) -> None:
        self.end_descendants()
        self.supervisor.send({"answer": None})

    def end_descendants(self) -> None:
        for child in self.children.values():
            self._forget(child)
        self.children.clear()
        end = time.monotonic() + 30
        while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < end:
            for descendant in descendants:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            time.sleep(0.005)
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass

    def _become_rank(self, channel: Channel, rank: int, log: Path, stack: Path) -> NoReturn:
        code = 1
        try:
            process.end_with_parent(signal.SIGKILL)
            os.setsid()
            process.run_in_long_turns()
            for number in process.STOPS:
                signal.signal(number, signal.SIG_DFL)
            self.selector.close()
            for other in (self.supervisor, *(child.channel for child in self.children.values())):
                other.close()
            # What a subject prints stays out of the terminal, and is shown if its rank dies.
            output = os.open(log, os.O_WRONLY | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            stacks = os.open(stack, os.O_WRONLY | os.O_APPEND)
            faulthandler.enable(stacks, all_threads=False)
            faulthandler.register(signal.SIGUSR2, stacks, all_threads=True)
            worker.serve(channel, rank, stacks)
            code = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _relay(self, rank: int) -> bool:
        child = self.children.get(rank)
        if child is None or child.channel.fileno() < 0:
            return False
        try:
            messages = child.channel.read()
        except Closed:
            self._forget(child)
            return False
        for message in messages:
            self.supervisor.send({"rank": rank, **message})
        return True

    def _forget(self, child: Child) -> None:
        if child.channel.fileno() >= 0:
            self.selector.unregister(child.channel)
            child.channel.close()

    def _reap(self) -> None:
        while self.children:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            for rank, child in self.children.items():
                if child.pid == pid:
                    child.ended = True
                    self.supervisor.send({"rank": rank, "ended": os.waitstatus_to_exitcode(status)})


def _text(path: Path, start: int) -> str:
    with path.open("rb") as file:
        file.seek(max(start, 0))
        return file.read(1 << 16).decode(errors="replace")


def _tail(path: Path) -> str:
    return _text(path, path.stat().st_size - _TAIL_BYTES).strip()


def _leave(number: int, frame: object) -> NoReturn:
    raise Closed(signal.Signals(number).name)


def main() -> int:
    """The argument is the supervisor's socket; without one, the supervisor is found through torchrun's store."""
    supervisor = Channel(socket.socket(fileno=int(sys.argv[1]))) if sys.argv[1:] else launched.join()
    process.adopt_orphans()
    with tempfile.TemporaryDirectory(prefix="epgate-host-") as scratch:
        host = Host(supervisor, Path(scratch))
        try:
            for number in process.STOPS:
                signal.signal(number, _leave)
            supervisor.send({"answer": worker.node_id()})
            return host.serve()
        except Closed:
            return Exit.NOT_MEASURED
        finally:
            for number in process.STOPS:
                signal.signal(number, signal.SIG_IGN)
            host.end_descendants()


if __name__ == "__main__":
    os._exit(main())  # tearing torch down takes longer than all of a small run
