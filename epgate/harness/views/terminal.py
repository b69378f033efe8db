"""A document for a terminal or a log."""

from collections.abc import Iterable, Sequence

from rich.console import Console

from epgate.harness.review.coverage import State
from epgate.harness.views import document
from epgate.harness.views.document import Block, Line
from epgate.harness.views.text import COLOURS, Pieces, one_line, quoted, say, say_table

STYLES: dict[State, str] = {
    "passed": COLOURS["passed"],
    "failed": COLOURS["failed"],
    "not_measured": COLOURS["not_measured"],
    "waived": "magenta",
    "past_limit": "dim",
    "not_required": "dim",
}


def show(blocks: Sequence[Block], console: Console, full: bool = False) -> None:
    """`full` opens the folds."""
    for block in blocks:
        match block:
            case document.Banner(text, state):
                say(console, one_line(text), f"bold {STYLES[state]}")
            case document.Heading(line, _):
                say(console)
                say_table(console, [[pieces(line, "bold")]])
            case document.Paragraph(line, quiet):
                say_table(console, [[pieces(line, "dim" if quiet else "")]])
            case document.Facts(rows):
                _indented(console, ([[(name, "dim")], pieces(line)] for name, line in rows))
            case document.Table(heads, rows):
                cells = ([pieces(line) for line in row] for row in rows)
                _indented(console, [[[(head, "dim")] for head in heads], *cells])
            case document.Item(line, quote, command):
                _indented(console, [[pieces(line)]])
                if quote:
                    say(console, quoted(quote, "    "))
                if command:
                    say(console, one_line(f"    {command[0]}: {command[1]}"))
            case document.Fold(title, inner) if full:
                say(console, f"\n  {one_line(title)}", "bold")
                show(inner, console, full)


def _indented(console: Console, rows: Iterable[Sequence[Pieces]]) -> None:
    say_table(console, ([[("  ", ""), *first], *rest] for first, *rest in rows))


def pieces(line: Line, style: str = "") -> Pieces:
    return [
        (span if isinstance(span, str) else span.text, STYLES[span.state] if isinstance(span, document.Tag) else style)
        for span in document.punctuated(line)
    ]
