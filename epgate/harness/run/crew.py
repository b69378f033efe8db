"""The ranks of one job. They start once, and again only after a case has left them dead or out of step."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from epgate.gates.core.case import Case
from epgate.harness.ranks.channel import Message
from epgate.harness.ranks.cluster import START_SECONDS, Cluster
from epgate.harness.ranks.pool import Answer, Pool
from epgate.harness.run.outcome import Outcome, breakdown, judge
from epgate.harness.run.probe import LOAD_SECONDS, Probed


class Crew:
    def __init__(
        self, cluster: Cluster, subject: Probed, world: int, on_ranks: bool, device: str, preload: Sequence[str] = ()
    ) -> None:
        self.cluster, self.subject, self.world, self.device, self.preload = cluster, subject, world, device, preload
        self.backend = (subject.backend or ("nccl" if device == "cuda" else "gloo")) if on_ranks else None
        self.observed: list[Message] = []  # by each rank: its node, GPU and backend
        self.seen: list[Any] = [*subject.seen]  # the code that the ranks loaded
        self._pool: Pool | None = None
        # A subject that has used up one whole deadline has failed already, and need not use up every other.
        self.impatient = False
        # Recompute imports this, at a second a rank. On CUDA the host leaves it, lest it touch the driver.
        if device == "cpu" and any(name.endswith("microbatches") for name in preload):
            self.preload = [*preload, "torch._dynamo"]

    def run(self, module: str, case: Case, seed: int, timeout: float) -> Outcome:
        if self._pool is None and (problem := self._start(timeout)):
            self._pool = None
            return problem
        answer = self._ask({"op": "case", "module": module, "case": asdict(case), "seed": seed}, timeout)
        self.impatient |= answer.overdue is not None
        if not answer.clean and not self._recovered(answer, timeout):
            self._pool = None
        return judge(answer)

    def finish(self, timeout: float) -> str | None:
        """Tear down in order, and say what went wrong if that fails."""
        problem = breakdown(self._ask({"op": "finish"}, max(timeout, LOAD_SECONDS))) if self._pool else None
        self._pool = None
        self.cluster.stop_ranks()
        return problem

    def _ask(self, order: Message, seconds: float) -> Answer:
        if self._pool is None:
            raise RuntimeError("no ranks are running")
        answer = self._pool.ask(order, seconds, impatient=self.impatient and order["op"] != "prepare")
        self.seen += [item for reply in answer.replies.values() for item in reply["seen"]]
        return answer

    def _start(self, timeout: float) -> Outcome | None:
        pool = self._pool = Pool(self.cluster, self.world, self.preload)
        order = {"device": self.device, "backend": self.backend, "nodes": pool.nodes}
        answer = self._ask({"op": "prepare", "rendezvous": self.cluster.rendezvous(), **order}, START_SECONDS)
        if not answer.clean:
            return Outcome("not_measured", f"the ranks could not start: {breakdown(answer)}", broke_down=True)
        self.observed = [reply for _, reply in sorted(answer.replies.items())]
        answer = self._ask(self.subject.load_order, max(timeout, LOAD_SECONDS) + self.subject.load_seconds * self.world)
        if not answer.clean:
            cause = breakdown(answer) or next(reply["error"] for reply in answer.replies.values() if "left" in reply)
            return Outcome("failed", f"while the subject was imported, {cause}", "setup", broke_down=True)
        return None

    def _recovered(self, answer: Answer, timeout: float) -> bool:
        # An error can leave a CUDA context unusable.
        if not answer.whole or self.device != "cpu":
            return False
        answer = self._ask({"op": "recover"}, min(timeout, 5.0))
        return answer.clean and len({reply["collectives"] for reply in answer.replies.values()}) == 1
