"""The supervisor's hosts: one of its own, and under torchrun one for each other launched process."""

import contextlib
import os
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import epgate
from epgate.harness.errors import Exit, HostLost
from epgate.harness.ranks import launched, process
from epgate.harness.ranks.channel import Channel, Closed, Message

START_SECONDS = 600  # importing torch from a cold network file system is slow, and is not the subject's doing


def _start_host(environment: Mapping[str, str], connection: socket.socket | None) -> subprocess.Popen[bytes]:
    root = str(Path(epgate.__file__).parent.parent)
    # -P keeps the user's folder off the path, where a file of theirs could shadow the standard library.
    start = f"import runpy, sys; sys.path.insert(0, {root!r}); import epgate; del sys.path[0]; "
    start += "runpy.run_module('epgate.harness.ranks.host', run_name='__main__')"
    fds = [connection.fileno()] if connection else []
    # One thread a rank: forking is then safe, and threaded sums cannot make a sound subject vary.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", start, *map(str, fds)],
        env={**environment, **threads},
        stdin=subprocess.DEVNULL,
        pass_fds=fds,
        start_new_session=True,
        preexec_fn=None if connection else lambda: process.end_with_parent(signal.SIGTERM),
    )


def follow(environment: Mapping[str, str]) -> int:
    """All that a launched process other than rank 0 does. It ends with the supervisor's exit code."""
    host = _start_host(environment, None)
    for number in process.STOPS:
        signal.signal(number, lambda *_: host.terminate())
    code = host.wait()
    return code if code >= 0 else Exit.NOT_MEASURED


class Cluster:
    def __init__(self, environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _start_host(environment, theirs)
        self.hosts = [Channel(ours)]
        self._scratch = tempfile.TemporaryDirectory(prefix="epgate-")
        self.scratch = Path(self._scratch.name)
        self._selector = selectors.DefaultSelector()
        self._events: deque[Message] = deque()
        self._answers: dict[int, Any] = {}
        self._nodes: list[str] = []
        self._store: Any = None

    @property
    def nodes(self) -> list[str]:
        """Each host's machine. The first use waits for the hosts, which start while the supervisor plans."""
        if not self._nodes:
            if (launched.world() or 1) > 1:
                try:
                    self._store, others = launched.gather((launched.world() or 1) - 1)
                except Closed as error:
                    raise HostLost(str(error)) from None
                self.hosts += others
            for number, host in enumerate(self.hosts):
                self._selector.register(host, selectors.EVENT_READ, number)
            self._nodes = self._collect(START_SECONDS)
        return self._nodes

    def rendezvous(self) -> Message:
        """Where a new set of ranks finds each other. A file needs no port, so runs never clash."""
        name = secrets.token_hex(8)
        if len(self.nodes) == 1:
            return {"file": str(self.scratch / name), "loopback": True}
        master = [os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])]
        return {"master": master, "prefix": f"epgate/{name}", "loopback": launched.on_loopback()}

    def send(self, host: int, order: Message) -> None:
        try:
            self.hosts[host].send(order)
        except Closed as error:
            raise HostLost(f"the host of rank {host} has gone ({error})") from None

    def ask(self, order: Message) -> list[Any]:
        """Every host's answer."""
        for host in range(len(self.nodes)):
            self.send(host, order)
        return self._collect(START_SECONDS)

    def event(self, seconds: float) -> Message | None:
        """The next message from any rank, if one comes in time."""
        if not self._events:
            self._read(seconds)
        return self._events.popleft() if self._events else None

    def stop_ranks(self) -> None:
        self.ask({"op": "stop"})
        self._events.clear()

    def abort(self) -> None:
        """From another thread: whatever waits on this cluster gets `HostLost`."""
        self._process.terminate()

    def close(self, code: int = Exit.INTERNAL) -> None:
        """End the hosts, and with them every rank. Launched processes exit with `code`."""
        for host in self.hosts:
            with contextlib.suppress(Closed):
                host.send({"op": "exit", "code": code})
        if not self._nodes:
            self._process.terminate()  # still importing, with no ranks
        try:
            self._process.wait(60)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for host in self.hosts:
            host.close()
        self._selector.close()
        self._scratch.cleanup()

    def _collect(self, seconds: float) -> list[Any]:
        end = time.monotonic() + seconds
        while len(self._answers) < len(self.hosts):
            if time.monotonic() > end:
                raise HostLost(f"a host gave no answer within {seconds:g} s")
            self._read(1.0)
        answers, self._answers = self._answers, {}
        return [answers[host] for host in range(len(self.hosts))]

    def _read(self, seconds: float) -> None:
        for key, _ in self._selector.select(max(seconds, 0.0)):
            try:
                messages = self.hosts[key.data].read()
            except Closed as error:
                raise HostLost(f"the host of rank {key.data} has gone ({error})") from None
            for message in messages:
                if "rank" in message:
                    self._events.append(message)
                else:
                    self._answers[key.data] = message["answer"]
