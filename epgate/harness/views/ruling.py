"""What `verify` and the run-time guard say."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import Console

from epgate.harness.views import markdown
from epgate.harness.views.text import COLOURS, count, for_log, one_line, quoted, say
from epgate.receipts.coverage import describe_setting
from epgate.receipts.decision import Decision, Failure, Finding, Gap
from epgate.receipts.requirement import Requirement
from epgate.receipts.schema import Verdict

_WORDS: dict[Verdict, str] = {"passed": "OK", "failed": "FAILED", "not_measured": "MISSING"}


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    # The command that measures each of a finding's gaps.
    commands: Callable[[Finding], dict[Gap, str]]
    receipts: int

    @property
    def headline(self) -> str:
        findings, rejected = self.decision.findings, self.decision.rejected
        if self.decision.admitted:
            modes = sum(len(finding.passed) for finding in findings)
            return f"ADMITTED: {count(modes, 'required mode')} passed, for the code as it is now."
        causes = [f"{count(len(rejected), 'file')} forged, damaged or untrusted"] * bool(rejected)
        for verdict, words in (("failed", "failed"), ("not_measured", "not measured")):
            if number := sum(finding.verdict == verdict for finding in findings):
                causes.append(f"{number} of {count(len(findings), 'requirement')} {words}")
        return f"DENIED: {'; '.join(causes)}{'' if self.receipts else '; there are no trusted receipts'}."

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each with its style."""
        for finding in self.decision.findings:
            yield one_line(f"{_WORDS[finding.verdict]} {_title(finding)}"), COLOURS[finding.verdict]
            for line in self._details(finding):
                yield line, ""
        for file, reason in self.decision.rejected:
            yield one_line(f"REJECTED {file}: {reason}"), COLOURS["failed"]
        yield self.headline, f"bold {COLOURS[self.decision.verdict]}"

    def show(self, console: Console) -> None:
        for line, style in self.lines():
            say(console, line, style)

    def __str__(self) -> str:
        return for_log("\n".join(line for line, _ in self.lines()))

    def as_markdown(self) -> str:
        lines = [f"## {markdown.MARKS[self.decision.verdict]}{self.headline}", ""]
        lines += markdown.rejected(list(self.decision.rejected))
        for finding in self.decision.findings:
            lines += [f"{markdown.MARKS[finding.verdict]}{markdown.span(_title(finding))}", ""]
            lines += [markdown.block("\n".join(self._details(finding))), ""]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return {
            "admitted": self.decision.admitted,
            "verdict": self.decision.verdict,
            "receipts": self.receipts,
            "requirements": [self._json(finding) for finding in self.decision.findings],
            "rejected": [{"file": file, "reason": reason} for file, reason in self.decision.rejected],
        }

    def _json(self, finding: Finding) -> dict[str, Any]:
        commands = self.commands(finding)
        return {
            "subject": finding.requirement.rule.subject,
            "requirement": _title(finding),
            "verdict": finding.verdict,
            "setting": describe_setting(finding.basis[0].receipt) if finding.basis else None,
            "passed": len(finding.passed),
            "missing": [
                {
                    "world": gap.world,
                    "gate": gap.mode and gap.mode.gate,
                    "routing": gap.mode and _routing(finding, gap.mode.routing),
                    "reason": gap.why,
                    "command": commands[gap],
                }
                for gap in finding.gaps
            ],
            "failures": [
                {"file": failure.source, "world": failure.receipt.setting.world, **failure.result.model_dump()}
                for failure in finding.failures
            ],
            "objections": finding.objections,
            "notes": finding.notes,
            "evidence": [item.source for item in finding.basis],
        }

    def _details(self, finding: Finding) -> Iterator[str]:
        if finding.passed:
            setting = describe_setting(finding.basis[0].receipt)
            yield one_line(f"  {count(len(finding.passed), 'mode')} passed in: {setting}")
        failures: dict[tuple[int, str, str], list[Failure]] = {}
        for failure in finding.failures:
            key = (failure.receipt.setting.world, failure.result.gate, failure.source)
            failures.setdefault(key, []).append(failure)
        for (world, gate, source), members in failures.items():
            routings = ", ".join(dict.fromkeys(failure.result.routing for failure in members))
            yield one_line(f"  Failed at world {world}, {gate}: {routings} (in {source})")
            yield quoted(members[0].result.reason or "no reason was recorded", "    ")
        for objection in finding.objections:
            yield one_line(f"  Refused: {objection}")
        steps: dict[str, dict[tuple[int | None, str], dict[str, list[str]]]] = {}
        for gap, command in self.commands(finding).items():
            gates = steps.setdefault(command, {}).setdefault((gap.world, gap.why), {})
            if gap.mode:
                gates.setdefault(gap.mode.gate, []).append(_routing(finding, gap.mode.routing))
        for command, groups in steps.items():
            for (at, why), gates in groups.items():
                first, _, rest = why.partition("\n")
                yield one_line(f"  Not measured{f' at world {at}' if at else ''}: {first}")
                if rest:
                    yield quoted(rest, "    ")
                yield from _modes(gates) if gates else ["    every required mode"]
            yield one_line(f"  To measure it{_where(finding.requirement)}:")
            yield one_line(f"    {command}")
        for note in finding.notes:
            yield one_line(f"  Note: {note}")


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


def _routing(finding: Finding, key: str) -> str:
    return finding.requirement.routings.get(key, key)


def _title(finding: Finding) -> str:
    requirement, rule = finding.requirement, finding.requirement.rule
    parts = [
        rule.subject,
        *(f"{name}={value}" for name, value in rule.options.items()),
        requirement.device,
        requirement.gpu,
        requirement.topology,
        requirement.model,
        f"world {' and '.join(map(str, rule.world))}" if rule.world else None,
    ]
    return ", ".join(part for part in parts if part)
