"""One set of ranks, asked one thing at a time, under a deadline."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from epgate.harness.ranks.channel import Message
from epgate.harness.ranks.cluster import Cluster

GRACE_SECONDS = 0.5  # for the others to finish, once one rank has left the case
IDLE_SECONDS = 2.0


@dataclass
class Answer:
    """What came of asking every rank."""

    world: int
    replies: dict[int, Message] = field(default_factory=dict)  # in order of arrival
    ended: dict[int, int] = field(default_factory=dict)  # exit codes, in order of death
    silent: dict[int, Message] = field(default_factory=dict)  # stack and last output of ranks with no reply
    overdue: str | None = None  # how the wait ran out

    @property
    def whole(self) -> bool:
        """Every rank replied, and lives."""
        return len(self.replies) == self.world and not self.ended

    @property
    def clean(self) -> bool:
        """And none left early, so they are still in step."""
        return self.whole and not any("left" in reply for reply in self.replies.values())


class Pool:
    def __init__(self, cluster: Cluster, world: int, preload: Sequence[str] = ()) -> None:
        self.cluster, self.world = cluster, world
        hosts = len(cluster.nodes)
        self.nodes = [cluster.nodes[rank % hosts] for rank in range(world)]
        cluster.stop_ranks()
        for host in range(min(hosts, world)):
            cluster.send(host, {"op": "spawn", "ranks": list(range(host, world, hosts)), "preload": list(preload)})
        cluster.ask({"op": "cpu_seconds"})  # answered once all are forked, so that no deadline covers the imports

    def ask(self, message: Message, seconds: float, *, impatient: bool = False) -> Answer:
        """`impatient` also gives up on ranks that have all stopped using the CPU."""
        for host in range(len(self.cluster.hosts)):
            self.cluster.send(host, {"op": "tell", "message": message})
        answer = Answer(self.world)
        deadline, left = time.monotonic() + seconds, False
        cpu, busy_at = -1.0, time.monotonic()
        while len(answer.replies.keys() | answer.ended.keys()) < self.world:
            event = self.cluster.event(min(deadline - time.monotonic(), 0.5))
            now = time.monotonic()
            if event is not None:
                busy_at = now
                if "ended" in event:
                    answer.ended[event["rank"]] = event["ended"]
                elif "reply" in event:
                    answer.replies[event["rank"]] = event["reply"]
                elif not left:
                    deadline = now + seconds  # a round of a sequence is done
                if not left and ("ended" in event or "left" in event.get("reply", {})):
                    deadline, left = min(deadline, now + GRACE_SECONDS), True
            elif now >= deadline:
                answer.overdue = None if left else f"past the deadline of {seconds:g} s"
                break
            elif impatient and not left:
                before, cpu = cpu, sum(self.cluster.ask({"op": "cpu_seconds"}))
                if cpu - before > 0.02:
                    busy_at = now
                elif now - busy_at > IDLE_SECONDS:
                    answer.overdue = f"again: every rank was idle for {IDLE_SECONDS:g} s"
                    break
        if silent := [rank for rank in range(self.world) if rank not in answer.replies]:
            for found in self.cluster.ask({"op": "stacks", "ranks": silent}):
                answer.silent.update({int(rank): detail for rank, detail in found.items()})
        return answer
