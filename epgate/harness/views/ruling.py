"""What `verify` and the run-time guard say."""

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rich.console import Console

from epgate.harness.views import markdown
from epgate.harness.views.assessment import (
    Commands,
    findings,
    needs_own_command,
    routing_name,
    small_print,
    title,
    unbound,
    variables,
    warnings,
)
from epgate.harness.views.document import Banner, Block, Code, Fold, Item, Line, Tag
from epgate.harness.views.modes import grouped
from epgate.harness.views.text import COLOURS, SCREEN, count, for_log, listed, one_line, say
from epgate.receipts.coverage import describe_setting
from epgate.receipts.decision import Assessment, Decision, FailedResult, Gap
from epgate.receipts.policy import Waiver
from epgate.receipts.schema import Verdict

_WORDS: dict[Verdict, str] = {"failed": "FAILED", "not_measured": "MISSING", "passed": "OK"}
_TO_MEASURE = "To measure what is missing"


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    # The command that measures each of an assessment's gaps.
    commands: Callable[[Assessment], dict[Gap, str]]
    receipts: int
    # Gives the one command that measures all that the policy lacks, where there is one.
    policy_run: Callable[[], str | None] = lambda: None

    @cached_property
    def remedy(self) -> str | None:
        gaps = ((assessment, gap) for assessment in self.decision.assessments for gap in assessment.gaps)
        return None if all(needs_own_command(*gap) for gap in gaps) else self.policy_run()

    @property
    def headline(self) -> str:
        assessments, rejected = self.decision.assessments, self.decision.rejected
        if self.decision.admitted:
            modes = sum(len(assessment.passed) for assessment in assessments)
            excused = sum(len(assessment.excused) for assessment in assessments)
            waived = f" and {excused:,} failed under a waiver" if excused else ""
            return f"ADMITTED: {count(modes, 'required mode')} passed{waived}, for the code as it is now."
        causes = [f"{count(len(rejected), 'file')} forged, damaged or untrusted"] * bool(rejected)
        for verdict, words in (("failed", "failed"), ("not_measured", "not measured")):
            if number := sum(assessment.verdict == verdict for assessment in assessments):
                causes.append(f"{number} of {count(len(assessments), 'requirement')} {words}")
        return f"DENIED: {'; '.join(causes)}{'' if self.receipts else '; there are no trusted receipts'}."

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each with its style."""
        yield self.headline, f"bold {COLOURS[self.decision.verdict]}"
        if self.remedy:
            yield from ((line, "") for line in (f"{_TO_MEASURE}:", one_line(f"  {self.remedy}")))
        for files, reason in self._rejected():
            yield one_line(f"REJECTED {files}: {reason}"), COLOURS["failed"]
        notes = [list(small_print(one)) for one in self._worst_first() if one.verdict == "passed"]
        shared = [line for line in notes[0] if all(line in own for own in notes)] if len(notes) > 1 else []
        for assessment in self._worst_first():
            yield one_line(f"{_WORDS[assessment.verdict]} {title(assessment)}"), COLOURS[assessment.verdict]
            yield from ((line, "") for line in findings(assessment, self._own_commands(assessment)))
            own = (line for line in small_print(assessment) if assessment.verdict != "passed" or line not in shared)
            yield from ((line, "dim") for line in own)
        if shared:
            yield from ((line, "dim") for line in ["For each requirement that is OK:", *shared])
        for waiver, state in self.decision.waivers:
            if state != "used":
                yield one_line(f"{state.capitalize()} waiver: {describe_waiver(waiver)}"), COLOURS["not_measured"]

    def show(self, console: Console) -> None:
        lines = list(self.lines())
        for line, style in lines + lines[:1] * (sum(line.count("\n") + 1 for line, _ in lines) > SCREEN):
            say(console, line, style)

    def __str__(self) -> str:
        return for_log("\n".join(line for line, _ in self.lines()))

    def verdict_blocks(self) -> Iterator[Block]:
        """The verdict, and the files and waivers that it turns on."""
        waived = self.decision.admitted and any(assessment.waived for assessment in self.decision.assessments)
        yield Banner(self.headline, "waived" if waived else self.decision.verdict)
        for files, reason in self._rejected():
            yield Item([Tag("REJECTED", "failed"), " ", Code(files)], reason)
        for waiver, state in self.decision.waivers:
            tag = Tag("waiver", "waived") if state == "used" else Tag(f"{state} waiver", "not_measured")
            routings = f" under {listed(waiver.routing)}" if waiver.routing else ""
            yield Item(
                [tag, " ", Code(waiver.subject), f", {waiver.gate}{routings}, until {waiver.until}: ", waiver.reason]
            )

    def requirement_blocks(self, messages: bool) -> Iterator[Block]:
        notes = []
        if self.remedy:
            yield Item(["Not every required mode is measured."], command=(_TO_MEASURE, self.remedy))
        for assessment in self._worst_first():
            line: Line = [Tag(_WORDS[assessment.verdict], assessment.verdict), " ", Code(title(assessment))]
            found = list(findings(assessment, self._own_commands(assessment), messages))
            if assessment.verdict == "passed" and len(found) == 1 and not assessment.waived:
                yield Item([*line, f": {count(len(assessment.passed), 'mode')} passed"])
            else:
                yield Item(line, _unindented(found))
            if own := list(small_print(assessment)):
                notes.append(Item([Code(title(assessment))], _unindented(own)))
        if notes:
            yield Fold("Declared limits, and what the receipts do not bind", notes)

    def as_markdown(self) -> str:
        return markdown.render([*self.verdict_blocks(), *self.requirement_blocks(messages=True)])

    def as_json(self) -> dict[str, Any]:
        return {
            "admitted": self.decision.admitted,
            "verdict": self.decision.verdict,
            "receipts": self.receipts,
            "command": self.remedy,
            "requirements": [self._json(assessment) for assessment in self.decision.assessments],
            "rejected": [{"file": file, "reason": reason} for file, reason in self.decision.rejected],
            "waivers": [{**waiver.model_dump(mode="json"), "state": state} for waiver, state in self.decision.waivers],
        }

    def _json(self, assessment: Assessment) -> dict[str, Any]:
        commands = self.commands(assessment)
        return {
            "subject": assessment.requirement.rule.subject,
            "requirement": title(assessment),
            "verdict": assessment.verdict,
            "setting": describe_setting(assessment.basis[0].receipt) if assessment.basis else None,
            "passed": len(assessment.passed),
            "missing": [
                {
                    "world": gap.world,
                    "gate": gap.mode and gap.mode.gate,
                    "routing": gap.mode and routing_name(assessment, gap.mode.routing),
                    "reason": gap.why,
                    "command": commands[gap],
                }
                for gap in assessment.gaps
            ],
            "failures": list(map(_failure_json, assessment.failures)),
            "waived": list(map(_failure_json, assessment.waived)),
            "objections": assessment.objections,
            "notes": assessment.notes,
            "unbound": unbound(assessment),
            "variables": variables(assessment),
            "warnings": list(warnings(assessment)),
            "evidence": [item.source for item in assessment.basis],
        }

    def _own_commands(self, assessment: Assessment) -> Commands:
        found = self.commands(assessment).items()
        return {gap: None if self.remedy and not needs_own_command(assessment, gap) else own for gap, own in found}

    def _worst_first(self) -> list[Assessment]:
        return sorted(self.decision.assessments, key=lambda assessment: list(_WORDS).index(assessment.verdict))

    def _rejected(self) -> Iterator[tuple[str, str]]:
        for members in grouped(self.decision.rejected, lambda file: file[1]):
            yield listed(file for file, _ in members), members[0][1]


def _unindented(lines: list[str]) -> str:
    return textwrap.dedent("\n".join(lines))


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
