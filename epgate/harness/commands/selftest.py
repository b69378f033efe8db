"""`epgate selftest`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from epgate.harness.commands import options as o
from epgate.harness.errors import Exit, UsageError
from epgate.harness.run.request import DEFAULT_TIMEOUT, Request
from epgate.harness.selftest.seeded import seeded_subjects
from epgate.harness.views.text import COLOURS, count, quoted, say

if TYPE_CHECKING:
    from epgate.harness.selftest.runner import Finding

_ROW = "{:<34}{:<11}{:<14}{:<10}{}"


def selftest(
    only: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Only names that hold this text.")] = None,
    world: Annotated[int, typer.Option(metavar="N", help="Ranks.")] = 4,
    device: o.Device = None,
    seed: o.Seed = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Seeds for each sound subject.")] = 10,
    everything: Annotated[
        bool, typer.Option("--all", help="Every gate against every fault, and every case under every seed.")
    ] = False,
    gates_only: Annotated[bool, typer.Option("--gates-only", help="Leave out the two tolerance tests.")] = False,
    timeout: o.Timeout = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the table as Markdown.")] = False,
) -> None:
    """Test the gates: every seeded fault must be caught, and every sound subject must pass."""
    subjects = [one for one in seeded_subjects() if not only or any(text in one.subject for text in only)]
    if not subjects:
        raise UsageError(f"No seeded subject's module or class has {' or '.join(map(repr, only or ()))} in its name.")
    deadline = DEFAULT_TIMEOUT if timeout is None else timeout
    request = Request(worlds=[world], device=device or "cpu", seed=seed or 0, timeout=deadline)
    from epgate.harness.selftest.runner import SelfTest, idle_gates

    console, findings = Console(highlight=False), []
    if not markdown:
        say(console, _ROW.format("Subject", "Kind", "5e-6 test", "allclose", "Caught by"), "bold")
    for finding in SelfTest(request, seeds, everything, gates_only).findings(subjects):
        if not finding.elsewhere:
            findings.append(finding)
            if not markdown:
                say(console, _ROW.format(*_cells(finding)), "" if finding.as_required else COLOURS["failed"])
    if markdown:
        _show_markdown(console, sorted(findings, key=lambda finding: subjects.index(finding.seeded)))
    idle = [] if only else idle_gates(findings, request.device)
    _show_summary(console, findings, idle, len(subjects) - len(findings))
    wrong = [finding for finding in findings if not finding.as_required]
    if any(not finding.unmeasured or (finding.failed and not finding.seeded.gate) for finding in wrong):
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.NOT_MEASURED if wrong or not findings else Exit.FAILED if idle else Exit.PASSED)


def _cells(finding: Finding) -> list[str]:
    from epgate.gates.tolerance import CRITERIA

    words = ("missed", "caught") if finding.seeded.gate else ("passed", "alarm")
    verdict = ", ".join(finding.failed)
    if not finding.as_required:
        problem = "NOT MEASURED" if finding.unmeasured else "MISSED" if finding.seeded.gate else "FALSE ALARM"
        verdict = f"{problem} {verdict}".strip()
    criteria = ["" if finding.objections is None else words[name in finding.objections] for name in CRITERIA]
    return [finding.seeded.name, finding.kind, *criteria, verdict or f"none, in {count(finding.cases, 'case')}"]


def _show_markdown(console: Console, findings: list[Finding]) -> None:
    say(console, "| Subject | Kind | What it does | Caught by | 5e-6 test | allclose |\n|---|---|---|---|---|---|")
    for finding in sorted(findings, key=lambda finding: (finding.seeded.gate is None, finding.kind)):
        name, kind, *criteria, verdict = _cells(finding)
        say(console, f"| {' | '.join([name, kind, finding.seeded.what, verdict, *criteria])} |")


def _show_summary(console: Console, findings: list[Finding], idle: list[str], elsewhere: int) -> None:
    from epgate.gates.tolerance import CRITERIA

    for finding in findings:
        if not finding.as_required:
            gate = finding.seeded.gate
            say(console, f"\n{finding.seeded.subject} must {f'fail {gate}' if gate else 'pass'}", COLOURS["failed"])
            for reason in filter(None, [*(f"{k}, {v}" for k, v in finding.failed.items()), finding.unmeasured]):
                say(console, quoted(reason, "  "))
    faults = [finding for finding in findings if finding.seeded.gate]
    sound = [finding for finding in findings if not finding.seeded.gate]
    caught, passed = (sum(finding.as_required for finding in group) for group in (faults, sound))
    say(console, f"\nThe gates caught {caught} of {count(len(faults), 'fault')}.", "bold")
    if tried := [finding.objections for finding in faults if finding.objections is not None]:
        whole, close = (sum(name in objections for objections in tried) for name in CRITERIA)
        say(console, f"The whole-tensor test at 5e-6 would have caught {whole}, and allclose at 6e-2 {close}.")
    say(console, f"{passed} of {count(len(sound), 'sound subject')} passed.")
    if elsewhere:
        say(console, f"Not run, as they are for another device: {count(elsewhere, 'subject')}.")
    if idle:
        say(console, f"These gates caught nothing: {'; '.join(idle)}.", COLOURS["failed"])
