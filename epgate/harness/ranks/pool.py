"""One set of ranks, given one order at a time, under a deadline."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from epgate.harness.ranks import messages as m
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.ranks.compilers import in_compiler

GRACE_SECONDS = 0.5  # for the others to finish, once one rank has left the case
IDLE_SECONDS = 2.0
POLL_SECONDS = 1.0  # between looks at what the processes are doing, while no rank says anything

R = TypeVar("R", bound=m.Reply)


@dataclass
class Replies(Generic[R]):
    """What came of giving every rank one order."""

    world: int
    by_rank: dict[int, R] = field(default_factory=dict)  # in order of arrival
    exited: dict[int, int] = field(default_factory=dict)  # exit codes, in order of death
    silent: dict[int, m.RankDump] = field(default_factory=dict)  # ranks with no reply
    overdue: str | None = None  # how the wait ran out
    compiling: bool = False  # a compiler was still at work then
    seconds: float = 0.0

    @property
    def interruptions(self) -> dict[int, m.Interruption]:
        return {rank: reply.interruption for rank, reply in self.by_rank.items() if reply.interruption}

    @property
    def complete(self) -> bool:
        """Whether every rank replied and is alive."""
        return len(self.by_rank) == self.world and not self.exited

    @property
    def clean(self) -> bool:
        """Whether every rank also carried the order out to its end, so that all are still in step."""
        return self.complete and not self.interruptions


class RankPool:
    def __init__(self, cluster: Cluster, world: int, compile_seconds: float, preload: Sequence[str] = ()) -> None:
        self.cluster, self.world, self.compile_seconds = cluster, world, compile_seconds
        self.nodes = cluster.start_ranks(world, preload)

    def ask(self, order: m.Order, expected: type[R], seconds: float, *, stop_when_idle: bool = False) -> Replies[R]:
        """Waits for every rank's reply. The deadline starts again after each round, and while a compiler runs."""
        self.cluster.broadcast(order)
        replies: Replies[R] = Replies(self.world)
        start = round_start = busy_at = time.monotonic()
        deadline, cpu_seconds, interrupted = start + seconds, -1.0, False
        while len(replies.by_rank.keys() | replies.exited.keys()) < self.world:
            event = self.cluster.next_event(min(deadline - time.monotonic(), POLL_SECONDS / (1 + stop_when_idle)))
            now = time.monotonic()
            if event is not None:
                busy_at = now
                if isinstance(event, m.Exited):
                    replies.exited[event.rank] = event.code
                elif isinstance(event, expected):
                    replies.by_rank[event.rank] = event
                elif isinstance(event, m.RoundDone) and not interrupted:
                    deadline, round_start = now + seconds, now
                if not interrupted and (replies.exited or replies.interruptions):
                    deadline, interrupted = min(deadline, now + GRACE_SECONDS), True
                continue
            if interrupted:
                if now >= deadline:
                    break
                continue
            hosts = self.cluster.ask(m.ReportActivity(), m.Activity)
            before, cpu_seconds = cpu_seconds, sum(host.cpu_seconds for host in hosts)
            if cpu_seconds - before > 0.02:
                busy_at = now
            compiling = any(host.compiling for host in hosts) or (
                now >= deadline and any(in_compiler(dump.stack) for dump in self._dumps(replies).values())
            )
            if compiling and now - round_start < self.compile_seconds:
                deadline, busy_at = now + seconds, now
            elif now >= deadline:
                replies.overdue, replies.compiling = f"past the deadline of {seconds:g} s", compiling
                break
            elif stop_when_idle and not compiling and now - busy_at > IDLE_SECONDS:
                replies.overdue = f"again: every rank was idle for {IDLE_SECONDS:g} s"
                break
        replies.seconds = time.monotonic() - start
        replies.silent = self._dumps(replies)
        return replies

    def _dumps(self, replies: Replies[R]) -> dict[int, m.RankDump]:
        silent = [rank for rank in range(self.world) if rank not in replies.by_rank]
        hosts = self.cluster.ask(m.DumpStacks(ranks=silent), m.Stacks) if silent else []
        return {rank: dump for host in hosts for rank, dump in host.dumps.items()}
