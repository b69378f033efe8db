"""The supervisor's hosts: one of its own, and under torchrun one for each other launched process."""

import contextlib
import queue
import secrets
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import epgate
from epgate.harness.errors import CannotMeasure, Exit
from epgate.harness.provenance.interposer import preloading
from epgate.harness.ranks import launched, process
from epgate.harness.ranks import messages as m
from epgate.harness.ranks.channel import Channel, Closed

START_SECONDS = 600  # importing torch from a cold network file system is slow, and is not the subject's doing

A = TypeVar("A", bound=m.Message)
T = TypeVar("T")
R = TypeVar("R")


def _start_host(environment: Mapping[str, str], connection: socket.socket | None) -> subprocess.Popen[bytes]:
    root = str(Path(epgate.__file__).parent.parent)
    # -P keeps the user's folder off the path, where a file of theirs could shadow the standard library.
    start = f"import runpy, sys; sys.path.insert(0, {root!r}); import epgate; del sys.path[0]; "
    start += "runpy.run_module('epgate.harness.ranks.keeper', run_name='__main__')"
    fds = [connection.fileno()] if connection else []
    # One thread a rank: forking is then safe, and threaded sums cannot make a sound subject vary.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", start, *map(str, fds)],
        env=preloading({**environment, **threads}),
        stdin=subprocess.DEVNULL,
        pass_fds=fds,
        start_new_session=True,
        preexec_fn=None if connection else lambda: process.end_with_parent(signal.SIGTERM),
    )


def lend_host(environment: Mapping[str, str]) -> int:
    """Runs a host for rank 0's supervisor, as every other launched process does, and returns the run's exit code."""
    host = _start_host(environment, None)
    for number in process.STOPS:
        signal.signal(number, lambda *_: host.terminate())
    code = host.wait()
    return code if code >= 0 else Exit.NOT_MEASURED


class Cluster:
    def __init__(self, environment: Mapping[str, str], hosts: int = 1) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = _start_host(environment, theirs)
        self._hosts, self._expected = [Channel(ours)], hosts
        self._scratch = tempfile.TemporaryDirectory(prefix="epgate-")
        self.scratch = Path(self._scratch.name)
        self._selector = selectors.DefaultSelector()
        self._events: deque[m.RankEvent] = deque()
        self._answers: dict[int, m.Message] = {}
        self._nodes: list[str] = []
        self._store: Any = None
        self._address = "127.0.0.1"

    @property
    def nodes(self) -> list[str]:
        """Each host's machine. The first use waits for the hosts, which start while the supervisor plans."""
        if not self._nodes:
            if self._expected > 1:
                try:
                    self._store, self._address, others = launched.accept_hosts(self._expected - 1)
                except Closed as error:
                    raise CannotMeasure(str(error)) from None
                self._hosts += others
            for number, host in enumerate(self._hosts):
                self._selector.register(host, selectors.EVENT_READ, number)
            infos = self.ask(m.DescribeHost(), m.HostInfo)
            self._nodes = [info.node for info in infos]
            _require_same_software(infos)
        return self._nodes

    def rendezvous(self) -> m.Rendezvous:
        name = secrets.token_hex(8)
        if len(self.nodes) == 1:
            return m.Rendezvous(file=str(self.scratch / name))  # a file needs no port, so runs never clash
        return m.Rendezvous(prefix=f"epgate/{name}", supervisor=self._address)

    def start_ranks(self, world: int, preload: Sequence[str]) -> list[str]:
        """Replaces the running ranks, and returns the node of each new one."""
        hosts = len(self.nodes)
        for host in range(hosts):
            self._send(host, m.StartRanks(ranks=list(range(host, world, hosts)), preload=list(preload)))
        self._collect(m.Done)
        self._events.clear()
        return [self.nodes[rank % hosts] for rank in range(world)]

    def stop_ranks(self) -> None:
        if self.nodes:
            self.ask(m.StopRanks(), m.Done)
        self._events.clear()

    def broadcast(self, message: m.Message) -> None:
        for host in range(len(self._hosts)):
            self._send(host, message)

    def ask(self, message: m.Message, answer: type[A]) -> list[A]:
        """Every host's answer to a message."""
        self.broadcast(message)
        return self._collect(answer)

    def next_event(self, seconds: float) -> m.RankEvent | None:
        """The next message from any rank, if one comes in time."""
        if not self._events:
            self._read(seconds)
        return self._events.popleft() if self._events else None

    def abort(self) -> None:
        """Ends the host from another thread, so that whatever waits on it gets `CannotMeasure`."""
        self._process.terminate()

    def close(self, code: int = Exit.INTERNAL) -> None:
        """Ends the hosts, and with them every rank. Launched processes exit with `code`."""
        for host in self._hosts:
            with contextlib.suppress(Closed):
                host.send(m.Shutdown(code=code))
        if not self._nodes:
            self._process.terminate()  # still importing, with no ranks
        try:
            self._process.wait(60)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for host in self._hosts:
            host.close()
        self._selector.close()
        self._scratch.cleanup()

    def _send(self, host: int, message: m.Message) -> None:
        try:
            self._hosts[host].send(message)
        except Closed as error:
            raise CannotMeasure(f"the host of rank {host} has gone ({error})") from None

    def _collect(self, expected: type[A]) -> list[A]:
        end = time.monotonic() + START_SECONDS
        while len(self._answers) < len(self._hosts):
            if time.monotonic() > end:
                raise CannotMeasure(f"a host gave no answer within {START_SECONDS} s")
            self._read(1.0)
        answers = [answer for _, answer in sorted(self._answers.items()) if isinstance(answer, expected)]
        self._answers = {}
        if len(answers) < len(self._hosts):
            raise CannotMeasure("a host answered another question than the one that it was asked")
        return answers

    def _read(self, seconds: float) -> None:
        for key, _ in self._selector.select(max(seconds, 0.0)):
            try:
                messages = self._hosts[key.data].read()
            except Closed as error:
                raise CannotMeasure(f"the host of rank {key.data} has gone ({error})") from None
            for message in messages:
                if isinstance(message, m.RankEvent):
                    self._events.append(message)
                else:
                    self._answers[key.data] = message


def _require_same_software(hosts: Sequence[m.HostInfo]) -> None:
    """A receipt names one torch and one version of the gates, so every node must run those."""
    for rank, host in enumerate(hosts):
        for name, version in hosts[0].software.items():
            if (other := host.software.get(name)) != version:
                raise CannotMeasure(f"rank {rank}'s node has {name} {other}, and rank 0's has {version}")


@contextlib.contextmanager
def map_on_clusters(
    function: Callable[[T, Cluster], R], items: Iterable[T], clusters: Sequence[Cluster]
) -> Iterator[Iterator[R]]:
    """Runs `function` on each item with whichever cluster is free. An exception ends all the clusters' hosts."""
    free: queue.SimpleQueue[Cluster] = queue.SimpleQueue()
    for cluster in clusters:
        free.put(cluster)

    def call(item: T) -> R:
        cluster = free.get()
        try:
            return function(item, cluster)
        finally:
            free.put(cluster)

    with ThreadPoolExecutor(len(clusters)) as executor:
        try:
            yield executor.map(call, items)
        except BaseException:
            executor.shutdown(wait=False, cancel_futures=True)
            for cluster in clusters:
                cluster.abort()
            raise
