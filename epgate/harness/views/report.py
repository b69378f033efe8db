"""What `run` prints at its end: the verdict, a line for each receipt, then each problem once."""

import shlex
from collections.abc import Iterator, Sequence

from rich.console import Console

from epgate.harness.review.coverage import ModeState, State
from epgate.harness.run.measurement import Measurement
from epgate.harness.run.request import Request
from epgate.harness.views import terminal
from epgate.harness.views.document import Line
from epgate.harness.views.modes import Scope, by_fault, gist, grouped, tally, totals
from epgate.harness.views.text import COLOURS, count, listed, one_line, quoted, say, say_table
from epgate.receipts.coverage import Cell, Where
from epgate.receipts.schema import Receipt, Verdict

MOST_FAULTS = 6  # shown for one subject; its receipts hold them all
Runs = Sequence[tuple[Measurement, Receipt]]


def headline(runs: Runs, verdict: Verdict) -> str:
    return totals(verdict, (mode.state for run in runs for mode in _modes(*run)))


def show_results(runs: Runs, console: Console) -> None:
    say_table(console, ([terminal.pieces(line) for line in _row(*run)] for run in runs))
    notes = [(run.plan.subject.spec.given, run.plan.form_note) for run, _ in runs]
    for name, note in dict.fromkeys(note for note in notes if note[1]):
        say(console, one_line(f"{name}: {note}"), COLOURS["not_measured"])
    files = ((mode.routing, mode.routing_note) for measured, _ in runs for mode in measured.plan.modes)
    for name, note in dict.fromkeys(file for file in files if file[1]):
        say(console, one_line(f"{name}: {note}"), "dim")
    for members in grouped(runs, lambda run: run[0].plan.subject.spec):
        _show_problems(members, console)


def show_earlier_failures(receipts: Sequence[Receipt], console: Console) -> None:
    """Those of an interrupted run, which did not come again when it went on."""
    for receipt in receipts:
        for result in receipt.results:
            mode = f"{receipt.subject.name}, world {receipt.setting.world}: {result.gate}, {result.routing}"
            say(console, "\n" + one_line(f"FAILED before the interrupt, and not since: {mode}"), COLOURS["failed"])
            say(console, quoted(result.reason or "", "  "))


def _modes(measured: Measurement, receipt: Receipt) -> Iterator[ModeState]:
    """A receipt lists the planned modes first, in order."""
    plan, asked = measured.plan, set(map(id, measured.asked(receipt)))
    for at, result in enumerate(receipt.results):
        state: State = receipt.outcome(result)
        if id(result) not in asked:
            state = "past_limit" if plan.modes[at].barred else "not_required"
        where = Where(plan.title, plan.size.removeprefix(", "), plan.world, result.gate, result.routing)
        yield ModeState(where, state, Cell(receipt, result))


def _row(measured: Measurement, receipt: Receipt) -> list[Line]:
    plan, modes = measured.plan, list(_modes(measured, receipt))
    gates = list(dict.fromkeys(mode.where.gate for mode in modes if mode.cell and mode.cell.result.cases))
    ran = f"{count(sum(result.cases for result in receipt.results), 'case')} of "
    ran += listed(gates) if len(gates) < 4 else count(len(gates), "gate")
    title = f"  {plan.title}" + (f" ({plan.share_note})" if plan.share_note else "")
    return [[title], [ran if gates else "no case ran"], tally(mode.state for mode in modes)]


def _show_problems(runs: Runs, console: Console) -> None:
    modes = [mode for run in runs for mode in _modes(*run)]
    scope, request = Scope(modes), runs[0][0].request
    # A rerun writes to the default folder. If that is this one, a receipt from another key would deny it all.
    key = f" --key {shlex.quote(request.key)}" if request.key and request.out == Request().out else ""

    def show(word: str, members: list[ModeState]) -> None:
        first, *others = members
        heading = f"{word} {first.where.subject}: {first.where.gate}, {first.routing}"
        say(console, "\n" + one_line(heading), COLOURS[first.verdict])
        say(console, quoted(first.reason or "", "  "))
        if others:
            named = "".join(map(str, scope.name(members)))
            say(console, one_line(f"  In all, {count(len(members), 'mode')}: {named}"))
        if first.state == "failed" and first.cell and first.cell.result.rerun:
            say(console, one_line(f"  Rerun: {first.cell.result.rerun}{key}"))

    failed = [mode for mode in modes if mode.state == "failed"]
    faults = by_fault(failed, lambda mode: mode.where.gate, lambda mode: mode.reason)
    for members in faults[:MOST_FAULTS]:
        show("FAILED", members)
    if rest := [mode.where.gate for members in faults[MOST_FAULTS:] for mode in members]:
        say(console, f"\nThe receipts also hold failures of {listed(rest, 40)}.")
    for members in grouped((mode for mode in modes if mode.state == "not_measured"), lambda mode: gist(mode.reason)):
        show("NOT MEASURED", members)
