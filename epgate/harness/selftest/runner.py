"""Tests the gates: each seeded fault must fail, and each sound subject must pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace

from epgate.gates import tolerance
from epgate.gates.core.catalogue import GATES
from epgate.harness.ranks.cluster import Cluster, map_on_clusters
from epgate.harness.ranks.messages import RECIPE_REFUSED
from epgate.harness.run.case_runner import CaseRunner
from epgate.harness.run.plan import SettingPlan
from epgate.harness.run.planner import Planner
from epgate.harness.run.request import Request
from epgate.harness.run.signing import scrubbed_environment
from epgate.harness.selftest.seeded import SeededSubject

# Subjects. One often waits, or uses a single core. But on a GPU, one's `large-offsets` can starve the other.
AT_A_TIME = {"cpu": 2, "cuda": 1}
STRIDE = 19  # after the first seed, each takes every so-many-th case


@dataclass
class SeededResult:
    """What the gates made of one seeded subject."""

    seeded: SeededSubject
    kind: str = ""
    cases: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # by gate: its first reason
    unmeasured: str | None = None
    other_device: bool = False
    quantised: bool = False
    objections: frozenset[str] | None = None  # the tolerance tests that would have failed it, if they were tried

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

    @contextmanager
    def run(self, subjects: Sequence[SeededSubject]) -> Iterator[Iterator[SeededResult]]:
        with ExitStack() as stack:
            first = subjects[: AT_A_TIME[self.request.device]]
            clusters = [stack.enter_context(closing(Cluster(scrubbed_environment()))) for _ in first]
            yield stack.enter_context(map_on_clusters(self._test, subjects, clusters))

    def _test(self, seeded: SeededSubject, cluster: Cluster) -> SeededResult:
        # A gate that the CPU runs only by name is named for its faults.
        named = [gate.name for gate in GATES if gate.opt_in_on_cpu and gate.name == seeded.gate][:1]
        worlds = [min(world, seeded.world or world) for world in self.request.worlds]
        plans = Planner(replace(self.request, subjects=[seeded.subject], gates=named, worlds=worlds)).plans(cluster)
        subject = plans[0].subject
        if subject.declared is None:
            return SeededResult(seeded, unmeasured=subject.crash)
        found = SeededResult(seeded, subject.declared.kind, quantised="bf16" not in subject.declared.formats)
        if self.request.device not in (subject.declared.limits.devices or ("cpu", "cuda")):
            return replace(found, other_device=True)
        # A seeded router or block refuses the recipes that it is not about.
        plans = [plan for plan in plans if not (plan.modes[0].skip or "").startswith(RECIPE_REFUSED)]
        for plan in plans:
            if seeded.gate in found.failed and not self.everything:
                break
            runner = CaseRunner(cluster, subject, plan.world, plan.on_ranks, plan.modules)
            usual_test = not (found.quantised and found.kind == "block")  # that one is written for experts
            if not self.gates_only and usual_test and plan is plans[0] and plan.case_count:
                found.objections = self._run_tolerance_tests(plan, runner, found)
            # A fault that hangs need not use up a whole deadline. A sound subject is given all of it.
            runner.stop_when_idle = seeded.gate is not None
            self._run_gates(plan, runner, found)
            if problem := runner.finish():
                found.failed.setdefault("teardown", problem)
        return found

    def _run_tolerance_tests(self, plan: SettingPlan, runner: CaseRunner, found: SeededResult) -> frozenset[str]:
        forward = {mode.gate.name for mode in plan.modes if mode.gate.direction == "forward"}
        case = tolerance.plain_case(found.kind, plan.geometry, found.seeded.gate not in forward)
        result = runner.run(tolerance.__name__, case, self.request.seed)
        if result.internal:
            raise RuntimeError(f"{found.seeded.subject}: {result.reason}")
        criteria = frozenset((tolerance.THREE_PERCENT,) if found.quantised else tolerance.CRITERIA)
        return criteria & result.notes if result.verdict == "passed" else criteria

    def _run_gates(self, plan: SettingPlan, runner: CaseRunner, found: SeededResult) -> None:
        named = found.seeded.gate
        modes = [mode for mode in plan.modes if mode.asked or mode.cases]
        modes = [mode for mode in modes if self.everything or named in (None, mode.gate.name)]
        found.unmeasured = found.unmeasured or next((mode.skip for mode in modes if mode.skip), None)
        cases = [(mode, case) for mode in modes for case in mode.cases]
        for turn in range(1 if named else self.seeds):
            for mode, case in cases if self.everything or not turn else cases[turn % STRIDE :: STRIDE]:
                if mode.gate.name in found.failed:
                    continue
                seed = self.request.seed + turn
                result = runner.run(mode.module, case, mode.case_seed(seed, case))
                found.cases += 1
                reason = f'{mode.routing}, seed {seed}, case "{case.label}": {result.reason}'
                # No seeded subject exhausts memory, so that is neither a catch nor a false alarm.
                if result.verdict == "failed" and not result.out_of_memory:
                    found.failed[mode.gate.name] = reason
                elif result.verdict != "passed":
                    found.unmeasured = found.unmeasured or reason


def idle_gates(results: Sequence[SeededResult], device: str) -> list[str]:
    """The gates that caught nothing. Each kind that a gate serves counts by itself."""
    caught = {(gate, result.kind) for result in results if result.seeded.gate for gate in result.failed}
    return [
        f"{gate.name} ({kind})"
        for gate in GATES
        if gate.device in (None, device) and not (gate.opt_in_on_cpu and device == "cpu")
        for kind in gate.kinds
        if (gate.name, kind) not in caught
    ]
