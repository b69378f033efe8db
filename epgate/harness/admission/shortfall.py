"""From the gaps of one requirement to the runs that fill them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from epgate.gates.core.catalogue import DEFAULT_WORLDS
from epgate.harness.admission.remedy import Remedies
from epgate.harness.provenance.spec import SubjectSpec, parse
from epgate.harness.ranks import launched
from epgate.harness.run.plan import ModePlan, SettingPlan
from epgate.harness.run.request import Request
from epgate.receipts.decision import Assessment, Gap
from epgate.receipts.requirement import routing_of
from epgate.receipts.schema import Setting
from epgate.subjects.declaration import DISTRIBUTED

# World, gate and routing. Without a gate, it stands for whatever the subject turns out to need.
Wanted = tuple[int | None, str | None, str | None]


@dataclass
class Shortfall:
    """One run's worth of gaps: those of one requirement that are to be measured in one setting."""

    assessment: Assessment
    gaps: list[Gap]
    setting: Setting | None  # that they must be measured in; None if no receipt counts yet
    planned: set[Wanted]  # by this and the earlier runs for the same gaps

    def request(self, remedies: Remedies, base: Request) -> tuple[Request, SubjectSpec]:
        """`base` gives what the policy leaves open, such as the seed."""
        requirement = self.assessment.requirement
        spec = remedies.spec(requirement)
        if not spec.module:  # it imports from the checkout's top, as it would under the command that `verify` gives
            spec = replace(parse(f"{spec.file}:{spec.entry}", remedies.root or Path.cwd()), given=spec.given)
        stated = remedies.setting(self.assessment, self.gaps[0].setting)
        if requirement.shape or (self.setting and self.setting.model):
            stated.setdefault("share", 1)  # a share that `run` chose by itself would not count
        worlds = list(requirement.rule.world or ())
        if self.setting:
            worlds = sorted({gap.world for gap in self.gaps if gap.world and (gap.mode is None or gap.mode.on_ranks)})
        request = replace(
            base,
            subjects=[spec.given],
            worlds=[] if launched.world() else worlds,
            gates=list(requirement.rule.gates or ()),
            routings=remedies.routings(requirement, list(requirement.routings)),
            **stated,
        )
        return request, spec

    def narrow(self, plans: list[SettingPlan]) -> list[SettingPlan]:
        """Of all that the request plans, what is missing."""
        if setting := self.setting:  # without a model, a request plans every form and recipe
            wanted = setting.geometry.form, setting.geometry.format, setting.recipe
            alike = [p for p in plans if (p.recorded_geometry.form, p.geometry.format, p.recipe) == wanted]
            plans = alike or plans
        chosen = [replace(plan, modes=tuple(m for m in plan.modes if self._lacks(plan, m, plans))) for plan in plans]
        chosen = [plan for plan in chosen if plan.subject.crash or any(not mode.barred for mode in plan.modes)]
        self.planned |= {(plan.world, *mode.key) for plan in chosen for mode in plan.modes}
        return chosen

    def _lacks(self, plan: SettingPlan, mode: ModePlan, plans: list[SettingPlan]) -> bool:
        requirement, key = self.assessment.requirement, (plan.world, *mode.key)
        if key in self.planned or not requirement.selects(*mode.key, mode.gate.direction):
            return False
        if self.setting:
            missing = set(map(_wanted, self.gaps))
            # A mode that cannot pass at this world is no gap, but a run that was not interrupted would have tried it.
            untried = bool(mode.moot and mode.cases) and key not in self._tried()
            named = (plan.world, mode.gate.name, mode.routing)
            return not missing.isdisjoint([key, named, (plan.world, None, None)]) or untried
        # No receipt says what the subject declares now, so the gaps may be those of another version.
        failures = self.assessment.failures
        if key in {(one.receipt.setting.world, one.result.gate, routing_of(one.result)) for one in failures}:
            return False
        return not plan.on_ranks or plan.world in self._required_worlds(plan, mode, plans)

    def _tried(self) -> set[Wanted]:
        receipts = (item.receipt for item in self.assessment.basis)
        return {(one.setting.world, r.gate, routing_of(r)) for one in receipts for r in one.results if r.cases}

    def _required_worlds(self, plan: SettingPlan, mode: ModePlan, plans: list[SettingPlan]) -> list[int]:
        rule, declared = self.assessment.requirement.rule, plan.subject.declared
        worlds = rule.world or mode.gate.worlds or DEFAULT_WORLDS
        planned = sorted({other.world for other in plans if other.on_ranks and other.world in worlds})
        blind = declared and declared.kind not in DISTRIBUTED and mode.gate.name not in (rule.gates or ())
        return planned[:1] if blind else planned


@dataclass
class Attempts:
    """What has been tried for one requirement. A mode that stays unmeasured is not tried twice."""

    runs: set[str] = field(default_factory=set)
    _asked: dict[Setting | None, set[Wanted]] = field(default_factory=dict)
    _planned: dict[Setting | None, set[Wanted]] = field(default_factory=dict)

    def shortfalls(self, assessment: Assessment) -> Iterator[Shortfall]:
        judged = assessment.basis[0].receipt.setting if assessment.basis else None
        for other in dict.fromkeys(gap.setting for gap in assessment.gaps):
            asked, planned = self._asked.setdefault(other, set()), self._planned.setdefault(other, set())
            gaps = [gap for gap in assessment.gaps if gap.setting == other and _wanted(gap) not in asked | planned]
            if gaps and not (other and other.capture):  # only the user knows where that file is
                asked.update(map(_wanted, gaps))
                yield Shortfall(assessment, gaps, other or judged, planned)


def _wanted(gap: Gap) -> Wanted:
    return (gap.world, gap.mode.gate, gap.mode.routing) if gap.mode else (gap.world, None, None)
