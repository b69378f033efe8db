"""Tests the gates: each seeded fault must fail, and each sound subject must pass."""

import queue
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

from epgate.gates import tolerance
from epgate.gates.core.catalogue import GATES
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.crew import Crew
from epgate.harness.run.plan import Job, Planner, case_seed
from epgate.harness.run.request import Request
from epgate.harness.run.signing import scrubbed_environment
from epgate.harness.selftest.seeded import Seeded

LANES = 2  # subjects at a time: one often waits, or uses a single core
SHARE = 19  # after the first seed, each takes every so-many-th case


@dataclass
class Finding:
    seeded: Seeded
    kind: str = ""
    cases: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # by gate: its first reason
    unmeasured: str | None = None
    elsewhere: bool = False  # it is for another device
    objections: frozenset[str] | None = None  # the tolerance criteria that would have failed it, if they were tried

    @property
    def as_required(self) -> bool:
        if self.seeded.gate:
            return self.seeded.gate in self.failed
        return self.cases > 0 and not self.failed and not self.unmeasured


@dataclass(frozen=True)
class SelfTest:
    request: Request
    seeds: int
    everything: bool  # every gate against every fault, and every case under every seed
    gates_only: bool = False  # without the tolerance tests

    def findings(self, subjects: Sequence[Seeded]) -> Iterator[Finding]:
        """As they come."""
        waiting, stop = iter(subjects), threading.Event()
        done: queue.Queue[Finding | BaseException] = queue.Queue()

        def lane() -> None:
            try:
                with closing(Cluster(scrubbed_environment())) as cluster:
                    while not stop.is_set() and (seeded := next(waiting, None)):
                        done.put(self._examine(seeded, cluster, stop))
            except BaseException as error:
                done.put(error)

        lanes = [threading.Thread(target=lane) for _ in range(min(LANES, len(subjects)))]
        for thread in lanes:
            thread.start()
        try:
            for _ in subjects:
                if isinstance(result := done.get(), BaseException):
                    raise result
                yield result
        finally:
            stop.set()
            for thread in lanes:
                thread.join()

    def _examine(self, seeded: Seeded, cluster: Cluster, stop: threading.Event) -> Finding:
        jobs = Planner(replace(self.request, subjects=[seeded.subject])).jobs(cluster)
        subject = jobs[0].subject
        if subject.declared is None:
            return Finding(seeded, unmeasured=subject.crash)
        finding = Finding(seeded, subject.declared.kind)
        if self.request.device not in (subject.declared.limits.devices or ("cpu", "cuda")):
            finding.elsewhere = True
            return finding
        for job in jobs:
            crew = Crew(cluster, subject, job.world, job.on_ranks, self.request.device, job.modules)
            if not self.gates_only and job is jobs[0] and any(step.cases for step in job.steps):
                forward = {step.mode.gate.name for step in job.steps if step.mode.gate.direction == "forward"}
                case = tolerance.plain_case(finding.kind, job.geometry, seeded.gate not in forward)
                outcome = crew.run(tolerance.__name__, case, self.request.seed, self.request.timeout)
                if outcome.internal:
                    raise RuntimeError(f"{seeded.subject}: {outcome.reason}")
                criteria = frozenset(tolerance.CRITERIA)
                finding.objections = criteria & outcome.notes if outcome.verdict == "passed" else criteria
            # A fault that hangs need not use up a whole deadline. A sound subject is given all of it.
            crew.impatient = seeded.gate is not None
            self._run_gates(job, crew, finding, stop)
            if problem := crew.finish(self.request.timeout):
                finding.failed.setdefault("teardown", problem)
        return finding

    def _run_gates(self, job: Job, crew: Crew, finding: Finding, stop: threading.Event) -> None:
        named = finding.seeded.gate
        steps = [step for step in job.steps if step.asked and (self.everything or named in (None, step.mode.gate.name))]
        finding.unmeasured = finding.unmeasured or next((step.skip for step in steps if step.skip), None)
        cases = [(step, case) for step in steps for case in step.cases]
        for turn in range(1 if named else self.seeds):
            share = cases if self.everything or not turn else cases[turn % SHARE :: SHARE]
            for step, case in share:
                if stop.is_set() or step.mode.gate.name in finding.failed:
                    continue
                seed = self.request.seed + turn
                outcome = crew.run(step.module, case, case_seed(seed, step, case), self.request.timeout)
                finding.cases += 1
                reason = f'{step.mode.routing}, seed {seed}, case "{case.label}": {outcome.reason}'
                if outcome.verdict == "failed":
                    finding.failed[step.mode.gate.name] = reason
                elif outcome.verdict != "passed":
                    finding.unmeasured = finding.unmeasured or reason


def idle_gates(findings: Sequence[Finding], device: str) -> list[str]:
    """The gates that caught nothing. Each line of the catalogue counts by itself."""
    caught = {(gate, finding.kind) for finding in findings if finding.seeded.gate for gate in finding.failed}
    return [
        f"{gate.name} ({', '.join(gate.kinds)})"
        for gate in GATES
        if gate.device in (None, device) and not any((gate.name, kind) in caught for kind in gate.kinds)
    ]
