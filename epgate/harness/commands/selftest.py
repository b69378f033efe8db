"""`epgate selftest`"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from epgate.harness.commands.options import request_options
from epgate.harness.errors import Exit, UsageError
from epgate.harness.run.request import Request
from epgate.harness.selftest.seeded import seeded_subjects
from epgate.harness.views.text import COLOURS, count, quoted, say

if TYPE_CHECKING:
    from epgate.harness.selftest.runner import SeededResult

_ROW = "{:<34}{:<11}{:<14}{:<10}{}"


@request_options("device", "seed", "timeout")
def selftest(
    only: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Only names that hold this text.")] = None,
    world: Annotated[int, typer.Option(metavar="N", help="Ranks.")] = 4,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Seeds for each sound subject.")] = 10,
    everything: Annotated[
        bool, typer.Option("--all", help="Every gate against every fault, and every case under every seed.")
    ] = False,
    gates_only: Annotated[bool, typer.Option("--gates-only", help="Leave out the tolerance tests.")] = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the table as Markdown.")] = False,
    **given: Any,
) -> None:
    """Test the gates: every seeded fault must be caught, and every sound subject must pass."""
    subjects = [one for one in seeded_subjects() if not only or any(text in one.subject for text in only)]
    if not subjects:
        raise UsageError(f"No seeded subject's module or class has {' or '.join(map(repr, only or ()))} in its name.")
    request = Request(worlds=[world], **given)
    from epgate.harness.selftest.runner import SelfTest, idle_gates

    console, results = Console(highlight=False), []
    if not markdown:
        say(console, _ROW.format("Subject", "Kind", "5e-6 test", "allclose", "Caught by"), "bold")
    try:
        with SelfTest(request, seeds, everything, gates_only).run(subjects) as coming:
            for result in (result for result in coming if not result.other_device):
                results.append(result)
                if not markdown:
                    say(console, _ROW.format(*_cells(result)), "" if result.as_required else COLOURS["failed"])
        if markdown:
            _show_markdown(console, results)
    finally:  # a run that is cut short keeps its reasons
        _show_reasons(console, results)
    idle = [] if only else idle_gates(results, request.device)
    _show_summary(console, results, idle, len(subjects) - len(results))
    wrong = [result for result in results if not result.as_required]
    if any(not result.unmeasured or (result.failed and not result.seeded.gate) for result in wrong):
        raise typer.Exit(Exit.FAILED)
    raise typer.Exit(Exit.NOT_MEASURED if wrong or not results else Exit.FAILED if idle else Exit.PASSED)


def _cells(result: SeededResult) -> list[str]:
    from epgate.gates.tolerance import CRITERIA

    words = ("missed", "caught") if result.seeded.gate else ("passed", "alarm")
    verdict = ", ".join(result.failed)
    if not result.as_required:
        problem = "NOT MEASURED" if result.unmeasured else "MISSED" if result.seeded.gate else "FALSE ALARM"
        verdict = f"{problem} {verdict}".strip()
    criteria = ["" if result.objections is None else words[name in result.objections] for name in CRITERIA]
    if result.quantised and result.objections is not None:
        criteria = [f"{words[bool(result.objections)]} at 3%", ""]
    return [result.seeded.name, result.kind, *criteria, verdict or f"none, in {count(result.cases, 'case')}"]


def _show_markdown(console: Console, results: list[SeededResult]) -> None:
    say(console, "| Subject | Kind | What it does | Caught by | 5e-6 test | allclose |\n|---|---|---|---|---|---|")
    for result in sorted(results, key=lambda result: (result.seeded.gate is None, result.kind)):
        name, kind, *criteria, verdict = _cells(result)
        say(console, f"| {' | '.join([name, kind, result.seeded.what, verdict, *criteria])} |")


def _show_reasons(console: Console, results: list[SeededResult]) -> None:
    for result in results:
        if not result.as_required:
            gate = result.seeded.gate
            say(console, f"\n{result.seeded.subject} must {f'fail {gate}' if gate else 'pass'}", COLOURS["failed"])
            for reason in filter(None, [*(f"{k}, {v}" for k, v in result.failed.items()), result.unmeasured]):
                say(console, quoted(reason, "  "))


def _show_summary(console: Console, results: list[SeededResult], idle: list[str], elsewhere: int) -> None:
    from epgate.gates.tolerance import CRITERIA

    faults = [result for result in results if result.seeded.gate]
    sound = [result for result in results if not result.seeded.gate]
    caught, passed = (sum(result.as_required for result in group) for group in (faults, sound))
    say(console, f"\nThe gates caught {caught} of {count(len(faults), 'fault')}.", "bold")
    if tried := [result.objections for result in faults if result.objections is not None and not result.quantised]:
        whole, close = (sum(name in objections for objections in tried) for name in CRITERIA)
        say(console, f"The whole-tensor test at 5e-6 would have caught {whole}, and allclose at 6e-2 {close}.")
    if tried := [result.objections for result in faults if result.objections is not None and result.quantised]:
        quantised = count(len(tried), "fault")
        say(
            console,
            f"Of {quantised} on quantised weights, a tolerance of 3% would have caught {sum(map(bool, tried))}.",
        )
    say(console, f"{passed} of {count(len(sound), 'sound subject')} passed.")
    if elsewhere:
        say(console, f"Not run, as they are for another device: {count(elsewhere, 'subject')}.")
    if idle:
        say(console, f"These gates caught nothing: {'; '.join(idle)}.", COLOURS["failed"])
