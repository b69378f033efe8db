"""What `run` prints at its end: a matrix of subject, gate and world, then each problem."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console

from epgate.harness.run.measurement import Measurement
from epgate.harness.views.text import COLOURS, WORDS, TableCell, count, one_line, quoted, say, say_table
from epgate.receipts.schema import Receipt, Result, worst

MOST_FAILURES = 6  # shown for one receipt, which holds them all


def show_matrix(runs: Sequence[tuple[Measurement, Receipt]], console: Console) -> None:
    # By subject and size, then by gate, then by column.
    tables: dict[str, dict[str, dict[str, TableCell]]] = defaultdict(lambda: defaultdict(dict))
    for measured, receipt in runs:
        plan, asked = measured.plan, measured.asked(receipt)
        table = tables[plan.subject.spec.given + plan.size + (f" ({plan.share_note})" if plan.share_note else "")]
        for gate in dict.fromkeys(result.gate for result in receipt.results):
            column = f"world {plan.world}" if plan.on_ranks else "one process"
            moot = any(mode.moot for mode in plan.modes if mode.gate.name == gate)
            table[gate][column] = _cell([result for result in asked if result.gate == gate], moot)
    for title, table in tables.items():
        columns = list(dict.fromkeys(column for row in table.values() for column in row))
        say(console, "\n" + one_line(title), "bold")
        rows = ([f"  {gate}", *(row.get(column, "") for column in columns)] for gate, row in table.items())
        say_table(console, [["", *((column, "bold") for column in columns)], *rows])
    for name, note in dict.fromkeys((run.plan.subject.spec.given, run.plan.form_note) for run, _ in runs):
        if note:
            say(console, one_line(f"{name}: {note}"), COLOURS["not_measured"])
    files = ((mode.routing, mode.routing_note) for measured, _ in runs for mode in measured.plan.modes)
    for name, note in dict.fromkeys(file for file in files if file[1]):
        say(console, one_line(f"{name}: {note}"), "dim")


def _cell(asked: Sequence[Result], moot: bool) -> TableCell:
    if not asked:
        return "does not apply" if moot else "declared limit", "dim"
    verdict = worst(result.verdict for result in asked)
    words = f"passed {count(sum(result.cases for result in asked), 'case')}" if verdict == "passed" else WORDS[verdict]
    return words, COLOURS[verdict]


def show_problems(measured: Measurement, receipt: Receipt, console: Console) -> None:
    plan, asked = measured.plan, measured.asked(receipt)
    failed = [result for result in asked if result.verdict == "failed"]
    # One for each gate first: nine routings of one gate usually tell the same story.
    firsts = list({result.gate: result for result in reversed(failed)}.values())[::-1]
    shown = sorted(firsts, key=failed.index)[:MOST_FAILURES]
    for result in shown:
        say(console, "\n" + one_line(f"FAILED {plan.title}: {result.gate}, {result.routing}"), COLOURS["failed"])
        say(console, quoted(result.reason or "", "  "))
        if others := [other.routing for other in failed if other.gate == result.gate and other is not result]:
            say(console, one_line(f"  Also under: {', '.join(others)}"))
        if result.rerun:
            say(console, one_line(f"  Rerun: {result.rerun}"))
    if rest := sorted({result.gate for result in failed} - {result.gate for result in shown}):
        say(console, f"\nThe receipt also holds failures of: {', '.join(rest)}.")
    unmeasured: dict[str, list[Result]] = {}
    for result in asked:
        if result.verdict == "not_measured":
            unmeasured.setdefault(result.reason or "", []).append(result)
    for reason, results in unmeasured.items():
        which = f"{results[0].gate}, {results[0].routing}" if len(results) == 1 else count(len(results), "mode")
        say(console, "\n" + one_line(f"NOT MEASURED {plan.title}: {which}"), COLOURS["not_measured"])
        say(console, quoted(reason, "  "))
