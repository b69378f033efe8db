"""A host: the fork server that imports torch once, forks ranks from itself and relays their messages.

It starts without the signing key, and never imports a subject or touches a GPU. When its supervisor goes, for
any reason, it ends every process below it.
"""

import contextlib
import faulthandler
import importlib
import os
import selectors
import signal
import socket
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from epgate.harness.collector import long_lived
from epgate.harness.errors import Exit
from epgate.harness.provenance.suite import suite_digest
from epgate.harness.ranks import compilers, devices, launched, process, worker
from epgate.harness.ranks import messages as m
from epgate.harness.ranks.channel import Channel, Closed

_TAIL_BYTES = 1500
_STACK_SECONDS = 0.5


@dataclass
class RankProcess:
    pid: int
    channel: Channel
    log: Path
    stack: Path
    exited: bool = False


class Host:
    def __init__(self, supervisor: Channel, scratch: Path) -> None:
        self.supervisor, self.scratch = supervisor, scratch
        self.ranks: dict[int, RankProcess] = {}
        self.selector = selectors.DefaultSelector()
        self.selector.register(supervisor, selectors.EVENT_READ)

    def serve(self) -> int:
        while True:
            for key, _ in self.selector.select(0.05):
                if key.fileobj is not self.supervisor:
                    self._relay(key.data)
                    continue
                for message in self.supervisor.read():
                    if isinstance(message, m.Shutdown):
                        return message.code
                    if isinstance(message, m.Order):
                        self._forward(message)
                    else:
                        self.supervisor.send(self._answer(message))
            self._reap()

    def stop_ranks(self) -> None:
        for child in self.ranks.values():
            self._disconnect(child)
        self.ranks.clear()
        process.end_descendants()

    def _answer(self, message: m.Message) -> m.Message:
        match message:
            case m.DescribeHost():
                versions = devices.environment("cpu")
                software = {name: versions[name] for name in ("python", "torch")} | {"epgate": suite_digest()[:12]}
                return m.HostInfo(node=devices.node_id(), software=software)
            case m.ReportActivity():
                return _activity()
            case m.DumpStacks():
                return self._stacks(message.ranks)
            case m.StartRanks():
                self.stop_ranks()
                self._start_ranks(message)
            case m.StopRanks():
                self.stop_ranks()
            case _:
                raise TypeError(f"a host cannot answer {type(message).__name__}")
        return m.Done()

    def _start_ranks(self, request: m.StartRanks) -> None:
        with long_lived():
            for module in request.preload:
                importlib.import_module(module)
        for rank in request.ranks:
            ours, theirs = socket.socketpair()
            log, stack = (self.scratch / f"{rank}.{suffix}" for suffix in ("log", "stack"))
            log.write_bytes(b"")
            stack.write_bytes(b"")
            if not (pid := os.fork()):
                ours.close()
                self._become_rank(Channel(theirs), rank, log, stack)
            theirs.close()
            self.ranks[rank] = RankProcess(pid, Channel(ours), log, stack)
            self.selector.register(self.ranks[rank].channel, selectors.EVENT_READ, rank)

    def _forward(self, order: m.Order) -> None:
        for child in self.ranks.values():
            with contextlib.suppress(Closed):  # `_reap` reports its end
                child.channel.send(order)

    def _stacks(self, ranks: list[int]) -> m.Stacks:
        asked = {rank: self.ranks[rank] for rank in ranks if rank in self.ranks}
        living = [child for child in asked.values() if not child.exited]
        for child in living:
            os.kill(child.pid, signal.SIGUSR2)
        end = time.monotonic() + _STACK_SECONDS + 0.05 * len(living)
        while time.monotonic() < end and not all(child.stack.stat().st_size for child in living):
            time.sleep(0.01)
        time.sleep(0.02)
        dumps = {rank: m.RankDump(stack=_text(child.stack, 0), log=_tail(child.log)) for rank, child in asked.items()}
        for child in living:
            os.truncate(child.stack, 0)  # a rank that was only compiling may be asked again
        return m.Stacks(dumps=dumps)

    def _become_rank(self, channel: Channel, rank: int, log: Path, stack: Path) -> NoReturn:
        code = 1
        try:
            process.end_with_parent(signal.SIGKILL)
            os.setsid()
            process.run_in_long_turns()
            for number in process.STOPS:
                signal.signal(number, signal.SIG_DFL)
            self.selector.close()
            for other in (self.supervisor, *(child.channel for child in self.ranks.values())):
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

    def _relay(self, rank: int) -> None:
        child = self.ranks.get(rank)
        if child is None or child.channel.fileno() < 0:
            return
        try:
            events = child.channel.read()
        except Closed:
            self._disconnect(child)
            return
        for event in events:
            if isinstance(event, m.RankEvent):
                event.rank = rank
                self.supervisor.send(event)

    def _disconnect(self, child: RankProcess) -> None:
        if child.channel.fileno() >= 0:
            self.selector.unregister(child.channel)
            child.channel.close()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while self.ranks and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for rank, child in self.ranks.items():
                    if child.pid == ended[0]:
                        child.exited = True
                        self.supervisor.send(m.Exited(rank=rank, code=os.waitstatus_to_exitcode(ended[1])))


def _activity() -> m.Activity:
    seconds, compiling = 0.0, False
    for descendant in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            seconds += sum(descendant.cpu_times()[:2])
            compiling |= compilers.is_compiler(descendant.name()) and descendant.status() != psutil.STATUS_ZOMBIE
    return m.Activity(cpu_seconds=seconds, compiling=compiling)


def _text(path: Path, start: int) -> str:
    with path.open("rb") as file:
        file.seek(max(start, 0))
        return file.read(1 << 16).decode(errors="replace")


def _tail(path: Path) -> str:
    return _text(path, path.stat().st_size - _TAIL_BYTES).strip()


def _leave(number: int, frame: object) -> NoReturn:
    raise SystemExit(Exit.NOT_MEASURED)


def main(connection: int | None, scratch: Path) -> int:
    supervisor = launched.connect_to_supervisor() if connection is None else Channel(socket.socket(fileno=connection))
    process.adopt_orphans()
    host = Host(supervisor, scratch)
    try:
        for number in process.STOPS:
            signal.signal(number, _leave)
        return host.serve()
    except (Closed, SystemExit):
        return Exit.NOT_MEASURED
    finally:
        for number in process.STOPS:
            signal.signal(number, signal.SIG_IGN)
        host.stop_ranks()
