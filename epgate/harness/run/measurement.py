"""One job's results, as its steps run in any order, and the receipt that they come to."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, replace
from datetime import UTC, datetime

import epgate
from epgate.gates.core.case import Case
from epgate.harness.admission.surroundings import topology_of
from epgate.harness.provenance.code import CodeChanged, bind, git_state, suite_digest
from epgate.harness.provenance.libraries import digest_of
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.crew import Crew
from epgate.harness.run.outcome import Outcome
from epgate.harness.run.plan import Job, Step, case_seed
from epgate.harness.run.request import Request
from epgate.receipts import schema
from epgate.receipts.schema import Receipt, Result, Verdict, worst

# Each breakdown costs a deadline or a restart. Past these counts more of them would tell nothing new.
BREAKDOWNS_A_MODE = 2
BREAKDOWNS_WITH_NO_SIGN_OF_LIFE = 6

Facts = dict[tuple[object, ...], tuple[int, dict[str, str]]]


@dataclass(frozen=True)
class Failure:
    step: Step
    case: Case
    outcome: Outcome


class Measurement:
    def __init__(self, job: Job, request: Request, cluster: Cluster, facts: Facts) -> None:
        self.job, self.request = job, request
        self.crew = Crew(cluster, job.subject, job.world, job.on_ranks, request.device, job.modules)
        self.results: dict[Step, Result] = {}
        self.failures: list[Failure] = []
        self.internal = False
        self._facts = facts  # shared with the run's other worlds
        self._against: dict[Step, int] = {}
        self._suite = suite_digest()
        self._breakdowns, self._alive = 0, False
        # What went wrong outside any gate.
        self._faults = [_outside("load", job.subject.crash)] if job.subject.crash else []

    def run(self, step: Step, progress: Callable[[], None] = lambda: None) -> Result:
        outcomes: list[tuple[Case, Outcome]] = []
        try:
            for case in step.cases:
                lifeless = not self._alive and self._breakdowns >= BREAKDOWNS_WITH_NO_SIGN_OF_LIFE
                if lifeless or sum(outcome.broke_down for _, outcome in outcomes) >= BREAKDOWNS_A_MODE:
                    break
                outcomes.append((case, self._run_case(step, case)))
                progress()
        finally:
            # A failure counts even if the run is interrupted, or if the step is run again and passes.
            if step not in self.results or self.results[step].verdict != "failed":
                self.results[step] = self._result(step, outcomes)
        return self.results[step]

    def finish(self) -> None:
        if problem := self.crew.finish(self.request.timeout):
            self._faults.append(_outside("teardown", f"at teardown, {problem}"))

    def receipt(self, run: str, complete: bool) -> Receipt:
        job, subject = self.job, self.job.subject
        results = [*(self.results.get(step) or self._result(step, []) for step in job.steps), *self._faults]
        try:
            code = bind(subject.spec, self.crew.seen)
        except CodeChanged as change:
            code, complete = bind(subject.spec, ()), False
            # Not even a failure can be laid at the door of the code that is there now.
            results = [r.model_copy(update={"verdict": "not_measured", "reason": str(change)}) for r in results]
        declared = subject.declared.model_dump(mode="json", exclude_defaults=True) if subject.declared else {}
        wire = declared.pop("wire", "bf16")
        return Receipt(
            run=run,
            created=datetime.now(UTC),
            complete=complete,
            seed=self.request.seed,
            suite=self._suite,
            git=git_state(subject.spec),
            environment=schema.Environment(epgate=epgate.__version__, **subject.environment),
            subject=schema.Subject.model_validate(
                {"kind": None, **declared, "name": subject.spec.name, "options": dict(subject.options), "code": code}
            ),
            setting=self._setting(wire),
            results=tuple(results),
        )

    def asked(self, receipt: Receipt) -> list[Result]:
        """The results of all that was asked for. A receipt lists the job's steps first, in order."""
        unasked = {at for at, step in enumerate(self.job.steps) if not step.asked}
        return [result for at, result in enumerate(receipt.results) if at not in unasked]

    def verdict(self, receipt: Receipt) -> Verdict:
        verdicts = [result.verdict for result in self.asked(receipt)]
        return worst(verdicts if receipt.complete else [*verdicts, "not_measured"])

    def _run_case(self, step: Step, case: Case) -> Outcome:
        outcome = self.crew.run(step.module, case, case_seed(self.request.seed, step, case), self.request.timeout)
        if case.across_worlds and outcome.verdict == "passed":
            key = (self.job.subject.spec, step.mode, case.label, case.geometry)
            world, facts = self._facts.setdefault(key, (self.job.world, outcome.facts))
            if differing := [name for name in facts if facts[name] != outcome.facts.get(name)]:
                # One world alone cannot show this, so there is no case to save, and the rerun names both.
                self._against[step] = world
                reason = f"{differing[0]} differs from that at world {world}"
                return replace(outcome, verdict="failed", reason=reason)
        self._breakdowns += outcome.broke_down
        self._alive |= not outcome.broke_down
        self.internal |= outcome.internal
        if outcome.verdict == "failed":
            self.failures.append(Failure(step, case, outcome))
        return outcome

    def _result(self, step: Step, outcomes: list[tuple[Case, Outcome]]) -> Result:
        missing = len(step.cases) - len(outcomes)
        verdicts = [outcome.verdict for _, outcome in outcomes]
        verdict = worst([*verdicts, "not_measured"] if missing else verdicts)
        alike = [(case, outcome) for case, outcome in outcomes if outcome.verdict == verdict]
        notes = {*step.notes, *(note for _, outcome in outcomes for note in outcome.notes)}
        reason = None
        if verdict != "passed" and alike:
            others = f" (and {len(alike) - 1} more of {len(outcomes)})" if len(alike) > 1 else ""
            reason = f'case "{alike[0][0].label}"{others}: {alike[0][1].reason}'
            notes |= {f"{missing} cases were not run"} if missing else set()
        elif verdict != "passed":
            lifeless = self._breakdowns >= BREAKDOWNS_WITH_NO_SIGN_OF_LIFE and not self._alive
            reason = step.skip or ("not run, as no earlier case could finish" if lifeless else "not run to its end")
        digests = "".join(outcome.digest for _, outcome in outcomes)
        mode, job = step.mode, self.job
        worlds = [world for world in (self._against.get(step), job.world) if world and job.on_ranks]
        rerun = self.request.command(job.subject.spec.given, worlds, mode.gate.name, step.routing)
        return Result(
            gate=mode.gate.name,
            routing=mode.routing,
            routing_sha256=step.routing_sha256,
            direction=mode.gate.direction,
            verdict=verdict,
            cases=len(outcomes),
            elements=sum(outcome.elements for _, outcome in outcomes),
            comparisons=tuple(sorted({name for _, outcome in outcomes for name in outcome.comparisons})),
            output_sha256=hashlib.sha256(digests.encode()).hexdigest() if digests else None,
            invariants={
                f"{case.label} {astuple(case.geometry)}": digest_of(outcome.facts)
                for case, outcome in outcomes
                if case.across_worlds and outcome.verdict == "passed" and outcome.facts
            },
            reason=reason,
            rerun=rerun if verdict != "passed" and not mode.barred_by else None,
            notes=tuple(sorted(notes)),
        )

    def _setting(self, wire: str) -> schema.Setting:
        observed = self.crew.observed
        nodes = len({rank["node"] for rank in observed})
        gpus = sorted({rank["gpu"] for rank in observed if rank["gpu"]})
        return schema.Setting.model_validate(
            {
                "device": self.request.device,
                "gpu": " + ".join(gpus) or None,
                "backend": (observed[0]["backend"] or "none") if observed else None,
                "topology": topology_of(observed) if observed else None,
                "nodes": nodes,
                "world": self.job.world,
                "model": self.job.model,
                "geometry": asdict(self.job.geometry),
                "wire": wire,
            }
        )


def _outside(name: str, reason: str) -> Result:
    return Result(gate=name, routing="none", direction="forward", verdict="failed", cases=1, elements=0, reason=reason)
