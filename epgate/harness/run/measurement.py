"""The results of one subject in one setting, as its modes run in any order, and the receipt that they come to."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import epgate
from epgate.gates.core.case import Case
from epgate.harness.admission.runtime import topology_of
from epgate.harness.provenance.code import CodeChanged, bind
from epgate.harness.provenance.digests import digest_of
from epgate.harness.provenance.git import git_state
from epgate.harness.provenance.suite import suite_digest
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.advice import with_advice
from epgate.harness.run.case_result import CaseResult
from epgate.harness.run.case_runner import CaseRunner
from epgate.harness.run.plan import ModePlan, SettingPlan, as_recorded
from epgate.receipts import schema
from epgate.receipts.schema import Receipt, Result, Verdict, worst

# Each breakdown costs a deadline or a restart. Past these counts more of them would tell nothing new.
MOST_BREAKDOWNS_IN_A_MODE = 2
MOST_BREAKDOWNS_BEFORE_A_CASE_FINISHES = 6
_IF_MENDED = "What it had loaded is not recorded, so if the mend is in another file, delete this run's receipt."

# For each case whose facts must not depend on the world: the first world that ran it, and its facts there.
WorldFacts = dict[tuple[object, ...], tuple[int, dict[str, str]]]
Progress = Callable[[Case], None]


@dataclass(frozen=True)
class FailedCase:
    mode: ModePlan
    case: Case
    result: CaseResult


class Measurement:
    def __init__(self, plan: SettingPlan, cluster: Cluster, world_facts: WorldFacts) -> None:
        self.plan, self.request = plan, plan.subject.request
        self.runner = CaseRunner(cluster, plan.subject, plan.world, plan.on_ranks, plan.modules)
        self.runner.geometries = [*dict.fromkeys(case.geometry for mode in plan.modes for case in mode.cases)]
        self.results: dict[ModePlan, Result] = {}
        self.failures: list[FailedCase] = []
        self.internal = False  # a gate crashed
        self.keeps = False  # what has ended counts even if the run is then interrupted
        self.finished = False  # its ranks have shut down
        self.halted = False  # by --fail-fast
        self.stops_at: Callable[[Result], bool] = lambda failure: False
        self.on_change: Callable[[Measurement], None] = lambda measured: None
        self.on_failure: Callable[[Measurement], None] = lambda measured: None  # at the first of each gate
        self._ranks_lost = False  # as it was at the finish: shrinking a case starts others
        self._world_facts = world_facts
        self._differs_from: dict[ModePlan, int] = {}  # the other world
        self._suite = suite_digest()
        self._breakdowns, self._any_finished = 0, False
        self._outside_gates = [_failure_in("load", f"{crash}\n{_IF_MENDED}")] if (crash := plan.subject.crash) else []

    def run(self, mode: ModePlan, progress: Progress = lambda case: None) -> Result:
        done: list[tuple[Case, CaseResult]] = []
        # A failure counts even if the run is interrupted, or if the mode is run again and passes.
        failed_before = mode in self.results and self.results[mode].verdict == "failed"

        def record(ended: bool) -> Result:
            if not failed_before:
                self.results[mode] = self._result(mode, done).model_copy(update={"kept": ended and self.keeps})
            return self.results[mode]

        try:
            for case in mode.cases:
                if self._hopeless or sum(result.broke_down for _, result in done) >= MOST_BREAKDOWNS_IN_A_MODE:
                    break
                done.append((case, self._run_case(mode, case)))
                if done[-1][1].verdict == "failed":
                    self.halted |= self.stops_at(record(ended=False))
                    if sum(failure.mode.gate == mode.gate for failure in self.failures) <= 1:
                        self.on_failure(self)
                    self.on_change(self)
                progress(case)
                if self.halted:
                    break
        except BaseException:
            record(ended=False)
            raise
        result = record(ended=True)
        self.on_change(self)
        return result

    def finish(self) -> None:
        self._ranks_lost = self.runner.ranks_lost
        if problem := self.runner.finish():
            self._outside_gates.append(_failure_in("teardown", f"at teardown, {problem}"))
        self.finished = True
        if self._outside_gates:
            self.halted |= self.stops_at(self._outside_gates[0])
            self.on_failure(self)
        self.on_change(self)

    def checkpoint(self, run: str, others: Iterable["Measurement"]) -> Receipt:
        """The receipt so far. Raises `CodeChanged`. Another thread may ask for it while a case runs.

        Each part is read before those that must cover it: an ending before its failure, a result before what it used.
        """
        complete = self.finished
        results = self._results()
        return self._receipt(run, complete, results, self._code(others), self._first_git_state)

    def receipt(self, run: str, complete: bool, others: Iterable["Measurement"] = ()) -> Receipt:
        """`others` are the run's other settings, whose ranks may have written what these ranks read."""
        git = git_state(self.plan.subject.spec)
        try:
            return self._receipt(run, complete, self._results(), self._code(others), git)
        except CodeChanged as change:
            # Not even a failure is evidence about the code that is there now.
            void = {"verdict": "not_measured", "reason": str(change), "kept": False}
            results = [result.model_copy(update=void) for result in self._results()]
            return self._receipt(run, False, results, bind(self.plan.subject.spec, ()), git)

    @functools.cached_property
    def _first_git_state(self) -> schema.Git | None:
        """Asking git again would be most of a checkpoint's cost."""
        return git_state(self.plan.subject.spec)

    def _results(self) -> list[Result]:
        results = self.results.copy()
        return [results.get(mode) or self._result(mode, []) for mode in self.plan.modes] + self._outside_gates

    def _code(self, others: Iterable["Measurement"]) -> schema.Code:
        elsewhere = (event for other in others for event in other.runner.seen)
        return bind(self.plan.subject.spec, self.runner.seen.copy(), elsewhere, self.request.options)

    def _receipt(
        self, run: str, complete: bool, results: list[Result], code: schema.Code, git: schema.Git | None
    ) -> Receipt:
        subject = self.plan.subject
        if complete:
            results = [result.model_copy(update={"kept": False}) for result in results]
        stated = subject.declared and subject.declared.in_format(self.plan.geometry.format)
        declared = stated.model_dump(mode="json", exclude_defaults=True) if stated else {}
        declared["declaration"] = dict(declared) or None
        wire = declared.pop("wire", "bf16")
        for name in ("activations", "formats"):  # evidence is of the form that ran, whatever else is declared
            declared.pop(name, None)
        return Receipt(
            run=run,
            created=datetime.now(UTC),
            complete=complete,
            ranks_lost=self._ranks_lost,
            seed=self.request.seed,
            suite=self._suite,
            git=git,
            environment=schema.Environment(epgate=epgate.__version__, **subject.environment),
            subject=schema.Subject.model_validate(
                {"kind": None, **declared, "name": subject.spec.name, "options": self.request.options, "code": code}
            ),
            setting=self._setting(wire),
            results=tuple(results),
        )

    def asked(self, receipt: Receipt) -> list[Result]:
        """All that was asked for, and every failure. A receipt lists the planned modes first, in order."""
        unasked = {at for at, mode in enumerate(self.plan.modes) if not mode.asked}
        return [result for at, result in enumerate(receipt.results) if at not in unasked or result.verdict == "failed"]

    def verdict(self, receipt: Receipt) -> Verdict:
        verdicts = [result.verdict for result in self.asked(receipt)]
        return worst(verdicts if receipt.complete else [*verdicts, "not_measured"])

    @property
    def _hopeless(self) -> bool:
        return not self._any_finished and self._breakdowns >= MOST_BREAKDOWNS_BEFORE_A_CASE_FINISHES

    @property
    def _why_not_run(self) -> str:
        if self.halted:
            return "not run, as --fail-fast stopped the run at a failure"
        return "not run, as no earlier case could finish" if self._hopeless else "not run to its end"

    def _run_case(self, mode: ModePlan, case: Case) -> CaseResult:
        result = self.runner.run(mode.module, case, mode.case_seed(self.request.seed, case))
        if case.across_worlds and result.verdict == "passed":
            key = (self.plan.subject.spec, mode.gate, mode.routing, case.label, case.geometry)
            world, facts = self._world_facts.setdefault(key, (self.plan.world, result.facts))
            if differing := [name for name in facts if facts[name] != result.facts.get(name)]:
                # One world alone cannot show this, so there is no case to save, and the rerun names both.
                self._differs_from[mode] = world
                return replace(result, verdict="failed", reason=f"{differing[0]} differs from that at world {world}")
        self._breakdowns += result.broke_down
        self._any_finished |= not result.broke_down
        self.internal |= result.internal
        if result.verdict == "failed":
            self.failures.append(FailedCase(mode, case, result))
        return result

    def _result(self, mode: ModePlan, done: list[tuple[Case, CaseResult]]) -> Result:
        results, missing = [result for _, result in done], len(mode.cases) - len(done)
        verdicts = [result.verdict for result in results]
        verdict = worst([*verdicts, "not_measured"] if missing else verdicts)
        alike = [(case, result) for case, result in done if result.verdict == verdict]
        notes = {*mode.notes, *(note for result in results for note in result.notes)}
        notes |= self.runner.notes if results else set()
        reason = None
        if verdict != "passed" and alike:
            others = f" (and {len(alike) - 1} more of {len(done)})" if len(alike) > 1 else ""
            reason = f'case "{alike[0][0].label}"{others}: {alike[0][1].reason}'
            if verdict == "failed" and (declared := self.plan.subject.declared):
                reason = with_advice(
                    reason, mode.gate.name, mode.routing, declared.kind, self.plan.world, self.results.values()
                )
            notes |= {f"{missing} cases were not run"} if missing else set()
        elif verdict != "passed":
            reason = mode.skip or self._why_not_run
        elif mode.moot:
            verdict, reason = "not_measured", mode.moot
        digests = "".join(result.digest for result in results)
        return Result(
            gate=mode.gate.name,
            routing=mode.routing,
            routing_sha256=mode.routing_sha256,
            direction=mode.gate.direction,
            verdict=verdict,
            cases=len(done),
            elements=sum(result.elements for result in results),
            comparisons=tuple(sorted({name for result in results for name in result.comparisons})),
            output_sha256=hashlib.sha256(digests.encode()).hexdigest() if digests else None,
            invariants={
                f"{case.label} {tuple(case.geometry.sizes.values())}": digest_of(result.facts)
                for case, result in done
                if case.across_worlds and result.verdict == "passed" and result.facts
            },
            reason=reason,
            rerun=self._rerun(mode) if verdict == "failed" or (reason and not (mode.barred or mode.moot)) else None,
            notes=tuple(sorted(notes)),
            seconds=round(sum(result.seconds for result in results), 3) if results else None,
            peak_bytes=max((result.peak_bytes for result in results if result.peak_bytes), default=None),
        )

    def _rerun(self, mode: ModePlan) -> str:
        plan, request = self.plan, self.request
        # A model's own form needs no name, and `--activation swiglu` would drop its weight on the input.
        named = bool(request.activations or (plan.form and not request.model))
        return request.command(
            fail_fast=False,
            activations=[plan.geometry.activation.name] * named,
            formats=[plan.geometry.format] * bool(request.formats or plan.geometry.format != "bf16"),
            subjects=[plan.subject.spec.given],
            worlds=[world for world in (self._differs_from.get(mode), plan.world) if world and plan.on_ranks],
            gates=[mode.gate.name],
            routings=[] if plan.capture else [mode.routing_argument],
            tokens=[plan.geometry.max_tokens],
            share=plan.share if plan.share > 1 else self.request.share,
        )

    def _setting(self, wire: str) -> schema.Setting:
        ranks = self.runner.placements
        return schema.Setting.model_validate(
            {
                "device": self.request.device,
                "gpu": " + ".join(sorted({rank.gpu for rank in ranks if rank.gpu})) or None,
                "backend": (self.runner.backend or "none") if ranks else None,
                "topology": topology_of([vars(rank) for rank in ranks]) if ranks else None,
                "nodes": len({rank.node for rank in ranks}),
                "world": self.plan.world,
                "model": self.plan.model,
                "geometry": self.plan.recorded_geometry,
                "whole_geometry": as_recorded(self.plan.whole_geometry) if self.plan.share > 1 else None,
                "wire": wire,
                "capture": self.plan.capture,
                "recipe": self.plan.recipe,
            }
        )


def _failure_in(phase: str, reason: str) -> Result:
    return Result(gate=phase, routing="none", direction="forward", verdict="failed", cases=1, elements=0, reason=reason)
