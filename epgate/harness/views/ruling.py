"""What `verify` and the run-time guard say."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from epgate.harness.views import markdown
from epgate.harness.views.text import COLOURS, count, for_log, one_line, quoted, say
from epgate.receipts.coverage import describe_setting, describe_size
from epgate.receipts.decision import Assessment, Decision, FailedResult, Gap
from epgate.receipts.policy import Waiver
from epgate.receipts.requirement import Requirement
from epgate.receipts.schema import Verdict

_WORDS: dict[Verdict, str] = {"passed": "OK", "failed": "FAILED", "not_measured": "MISSING"}


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    # The command that measures each of an assessment's gaps.
    commands: Callable[[Assessment], dict[Gap, str]]
    receipts: int

    @property
    def headline(self) -> str:
        assessments, rejected = self.decision.assessments, self.decision.rejected
        if self.decision.admitted:
            modes = sum(len(assessment.passed) for assessment in assessments)
            excused = sum(len(assessment.excused) for assessment in assessments)
            waived = f" and {excused} failed under a waiver" if excused else ""
            return f"ADMITTED: {count(modes, 'required mode')} passed{waived}, for the code as it is now."
        causes = [f"{count(len(rejected), 'file')} forged, damaged or untrusted"] * bool(rejected)
        for verdict, words in (("failed", "failed"), ("not_measured", "not measured")):
            if number := sum(assessment.verdict == verdict for assessment in assessments):
                causes.append(f"{number} of {count(len(assessments), 'requirement')} {words}")
        return f"DENIED: {'; '.join(causes)}{'' if self.receipts else '; there are no trusted receipts'}."

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each with its style."""
        for assessment in self.decision.assessments:
            yield one_line(f"{_WORDS[assessment.verdict]} {_title(assessment)}"), COLOURS[assessment.verdict]
            for line in self._details(assessment):
                yield line, ""
        for file, reason in self.decision.rejected:
            yield one_line(f"REJECTED {file}: {reason}"), COLOURS["failed"]
        for line in self._idle_waivers():
            yield line, COLOURS["not_measured"]
        yield self.headline, f"bold {COLOURS[self.decision.verdict]}"

    def _idle_waivers(self) -> Iterator[str]:
        for waiver, state in self.decision.waivers:
            if state != "used":
                yield one_line(f"{state.capitalize()} waiver: {describe_waiver(waiver)}")

    def show(self, console: Console) -> None:
        for line, style in self.lines():
            say(console, line, style)

    def __str__(self) -> str:
        return for_log("\n".join(line for line, _ in self.lines()))

    def as_markdown(self) -> str:
        lines = [f"## {markdown.MARKS[self.decision.verdict]}{self.headline}", ""]
        lines += markdown.rejected(list(self.decision.rejected))
        for assessment in self.decision.assessments:
            lines += [f"{markdown.MARKS[assessment.verdict]}{markdown.span(_title(assessment))}", ""]
            lines += [markdown.block("\n".join(self._details(assessment))), ""]
        for line in self._idle_waivers():
            lines += [markdown.span(line), ""]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return {
            "admitted": self.decision.admitted,
            "verdict": self.decision.verdict,
            "receipts": self.receipts,
            "requirements": [self._json(assessment) for assessment in self.decision.assessments],
            "rejected": [{"file": file, "reason": reason} for file, reason in self.decision.rejected],
            "waivers": [{**waiver.model_dump(mode="json"), "state": state} for waiver, state in self.decision.waivers],
        }

    def _json(self, assessment: Assessment) -> dict[str, Any]:
        commands = self.commands(assessment)
        return {
            "subject": assessment.requirement.rule.subject,
            "requirement": _title(assessment),
            "verdict": assessment.verdict,
            "setting": describe_setting(assessment.basis[0].receipt) if assessment.basis else None,
            "passed": len(assessment.passed),
            "missing": [
                {
                    "world": gap.world,
                    "gate": gap.mode and gap.mode.gate,
                    "routing": gap.mode and _routing(assessment, gap.mode.routing),
                    "reason": gap.why,
                    "command": commands[gap],
                }
                for gap in assessment.gaps
            ],
            "failures": list(map(_failure_json, assessment.failures)),
            "waived": list(map(_failure_json, assessment.waived)),
            "objections": assessment.objections,
            "notes": assessment.notes,
            "unbound": _unbound(assessment),
            "variables": _variables(assessment),
            "warnings": list(_warnings(assessment)),
            "evidence": [item.source for item in assessment.basis],
        }

    def _details(self, assessment: Assessment) -> Iterator[str]:
        if assessment.passed:
            setting = describe_setting(assessment.basis[0].receipt)
            yield one_line(f"  {count(len(assessment.passed), 'mode')} passed in: {setting}")
        failures: dict[tuple[int, str, str], list[FailedResult]] = {}
        for failure in assessment.failures:
            key = (failure.receipt.setting.world, failure.result.gate, failure.source)
            failures.setdefault(key, []).append(failure)
        for (world, gate, source), members in failures.items():
            routings = ", ".join(dict.fromkeys(failure.result.routing for failure in members))
            yield one_line(f"  Failed at world {world}, {gate}: {routings} (in {source})")
            yield quoted(members[0].result.reason or "no reason was recorded", "    ")
            if waiver := next(filter(None, (failure.waiver for failure in members)), None):
                yield one_line(f"    Its waiver ended on {waiver.until}: {waiver.reason}")
        waived: dict[tuple[int, Waiver], dict[str, None]] = {}
        for failure in assessment.waived:
            if failure.waiver:
                waived.setdefault((failure.receipt.setting.world, failure.waiver), {})[failure.result.routing] = None
        for (world, waiver), names in waived.items():
            mode = f"world {world}, {waiver.gate}: {', '.join(names)}"
            yield one_line(f"  Waived until {waiver.until}, the failure at {mode} ({waiver.reason})")
        for objection in assessment.objections:
            yield one_line(f"  Refused: {objection}")
        steps: dict[str, dict[tuple[int | None, str], dict[str, list[str]]]] = {}
        for gap, command in self.commands(assessment).items():
            gates = steps.setdefault(command, {}).setdefault((gap.world, gap.why), {})
            if gap.mode:
                gates.setdefault(gap.mode.gate, []).append(_routing(assessment, gap.mode.routing))
        for command, groups in steps.items():
            for (at, why), gates in groups.items():
                first, _, rest = why.partition("\n")
                yield one_line(f"  Not measured{f' at world {at}' if at else ''}: {first}")
                if rest:
                    yield quoted(rest, "    ")
                yield from _modes(gates) if gates else ["    every required mode"]
            yield one_line(f"  To measure it{_where(assessment.requirement)}:")
            yield one_line(f"    {command}")
        for note in assessment.notes:
            yield one_line(f"  Note: {note}")
        if assessment.verdict == "passed":
            if variables := _variables(assessment):
                shown = (name if len(value) > 6 else f"{name}={value}" for name, value in variables.items())
                yield one_line(f"  Measured with these variables set, which the guard compares: {', '.join(shown)}")
            for reason, names in _unbound(assessment).items():
                yield one_line(f"  Not bound: {reason}: {', '.join(names)}")
        for warning in _warnings(assessment):
            yield one_line(f"  Warning: {warning}")


def describe_waiver(waiver: Waiver) -> str:
    routings = f" under {', '.join(waiver.routing)}" if waiver.routing else ""
    return f"{waiver.subject}, {waiver.gate}{routings}, until {waiver.until} ({waiver.reason})"


def _failure_json(failure: FailedResult) -> dict[str, Any]:
    waiver = failure.waiver and failure.waiver.model_dump(mode="json")
    return {
        "file": failure.source,
        "world": failure.receipt.setting.world,
        **failure.result.model_dump(),
        "waiver": waiver,
    }


def _unbound(assessment: Assessment) -> dict[str, list[str]]:
    found: dict[str, dict[str, None]] = {}
    for item in assessment.basis:
        for unbound in item.receipt.subject.code.unbound:
            found.setdefault(unbound.reason, {}).update(dict.fromkeys(unbound.names))
        if item.receipt.format == 1:
            found["what receipts of format 1 left out"] = dict.fromkeys(["data files", "variables", "linked libraries"])
    return {reason: list(names) for reason, names in found.items()}


def _variables(assessment: Assessment) -> dict[str, str]:
    variables = (variable for item in assessment.basis for variable in item.receipt.subject.code.variables)
    return {variable.name: variable.value for variable in variables if variable.value is not None}


def _warnings(assessment: Assessment) -> Iterator[str]:
    """A requirement that leaves the size open is met by a toy, so its reader is told which size met it."""
    requirement = assessment.requirement
    unnamed = [name for name, value in (("`model`", requirement.shape), ("`tokens`", requirement.tokens)) if not value]
    if unnamed and assessment.verdict == "passed":
        size = describe_size(assessment.basis[0].receipt)
        yield f"the policy names no {' or '.join(unnamed)}, so a toy size would do. It was measured at {size}"


def _where(requirement: Requirement) -> str:
    """What the command cannot say of itself: on one machine it would measure another setting."""
    nodes = requirement.rule.nodes
    if (nodes or 1) > 1 or requirement.topology == "multi-node":
        return f", under torchrun on {nodes or 'several'} nodes"
    return ", with a GPU for each rank" if requirement.topology == "gpu-per-rank" else ""


def _modes(gates: dict[str, list[str]]) -> Iterator[str]:
    alike: dict[tuple[str, ...], list[str]] = {}
    for gate, routings in gates.items():
        alike.setdefault(tuple(routings), []).append(gate)
    for shared, names in alike.items():
        yield one_line(f"    {', '.join(names)}: {', '.join(shared)}")


def _routing(assessment: Assessment, key: str) -> str:
    return assessment.requirement.routings.get(key, key)


def _title(assessment: Assessment) -> str:
    requirement, rule = assessment.requirement, assessment.requirement.rule
    parts = [
        rule.subject,
        *(f"{name}={value}" for name, value in rule.options.items()),
        requirement.device,
        requirement.gpu,
        requirement.topology,
        requirement.model,
        requirement.activation,
        requirement.format,
        f"share at world {rule.share}" if rule.share else None,
        count(requirement.tokens, "token") if requirement.tokens else None,
        f"world {' and '.join(map(str, rule.world))}" if rule.world else None,
    ]
    return ", ".join(part for part in parts if part)
