"""`inspect` for a terminal or a log."""

from rich.console import Console
from rich.text import Text

from epgate.harness.views.summary import Matrix, Summary
from epgate.harness.views.text import COLOURS, WORDS, for_log, one_line, quoted, say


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
    show_rejected(summary.shelf.rejected, console)
    say(console, summary.headline, "bold")
    say(console, summary.caveat, "" if summary.shelf.checked else "bold yellow")


def show_rejected(rejected: list[tuple[str, str]], console: Console) -> None:
    for file, reason in rejected:
        say(console, one_line(f"REJECTED {file}: {reason}"), COLOURS["failed"])


def _table(matrix: Matrix, console: Console) -> None:
    """Padded by hand: a table that fits itself to a narrow log would cut verdicts short."""
    rows = {for_log(one_line(gate)): boxes for gate, boxes in matrix.rows().items()}
    left = max(map(len, ("gate", *rows)))
    width = max(len("world 64"), *(len(words) for boxes in rows.values() for _, words in boxes)) + 3
    heads = "".join(f"world {world}".rjust(width) for world in matrix.worlds)
    say(console, f"  {'gate':<{left}}{heads}", "bold")
    for gate, boxes in rows.items():
        cells = [(words.rjust(width), COLOURS[verdict] if verdict else "dim") for verdict, words in boxes]
        console.print(Text.assemble(f"  {gate:<{left}}", *cells), soft_wrap=True)
