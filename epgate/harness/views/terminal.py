"""`inspect` for a terminal or a log."""

from rich.console import Console

from epgate.harness.views.summary import Matrix, Summary
from epgate.harness.views.text import COLOURS, WORDS, TableCell, one_line, quoted, say, say_table


def show(summary: Summary, console: Console) -> None:
    for matrix in summary.matrices:
        say(console, one_line(matrix.subject), "bold")
        for name, value in (("Setting", matrix.setting), *matrix.facts()):
            say(console, f"  {name + ':':<11}{one_line(value)}")
        say(console)
        _table(matrix, console)
        for problem in matrix.problems():
            say(console, f"\n  {WORDS[problem.verdict]}: {one_line(problem.where)}", COLOURS[problem.verdict])
            say(console, quoted(problem.reason, "    "))
            if problem.rerun:
                say(console, f"    Rerun: {one_line(problem.rerun)}")
        say(console)
    show_rejected(summary.receipt_files.rejected, console)
    say(console, summary.headline, "bold")
    say(console, summary.caveat, "" if summary.receipt_files.checked else "bold yellow")


def show_rejected(rejected: list[tuple[str, str]], console: Console) -> None:
    for file, reason in rejected:
        say(console, one_line(f"REJECTED {file}: {reason}"), COLOURS["failed"])


def _table(matrix: Matrix, console: Console) -> None:
    rows: list[list[TableCell]] = [[("  gate", "bold"), *((f"world {world}", "bold") for world in matrix.worlds)]]
    for gate, boxes in matrix.rows().items():
        rows.append([f"  {gate}", *((words, COLOURS[verdict] if verdict else "dim") for verdict, words in boxes)])
    say_table(console, rows)
