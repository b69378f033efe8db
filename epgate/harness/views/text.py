"""Printing, with text from a subject or a file escaped so that no terminal or CI log acts on it."""

import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from epgate.receipts.schema import Verdict

Pieces = list[tuple[str, str]]  # each a text and its style
TableCell = str | tuple[str, str] | Pieces

SCREEN = 24  # after more lines than this, the verdict that led them is said again
WORDS: dict[Verdict, str] = {"passed": "passed", "failed": "FAILED", "not_measured": "not measured"}
COLOURS: dict[Verdict, str] = {"passed": "green", "failed": "bold red", "not_measured": "yellow"}

# Control codes, marks that reorder text, and what XML or UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# GitHub Actions and Azure Pipelines obey these wherever they stand in a log.
_LOG_COMMAND = re.compile(r"^(\s*):(?=:)|#(?=#(?:vso)?\[)", re.MULTILINE)


def inert(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return inert(text).replace("\n", "\\n")


def for_log(text: str) -> str:
    return _LOG_COMMAND.sub(lambda match: match[0] + "\\", inert(text))


def quoted(text: str, indent: str) -> str:
    """Marks every line, so that none can pass for one of ours."""
    return "\n".join(f"{indent}| {line}" for line in inert(text).split("\n"))


def say(console: Console, text: str = "", style: str = "") -> None:
    """Prints text without wrapping it, so that a command can be pasted."""
    console.print(_text(console, text, style), soft_wrap=True)


def say_table(console: Console, rows: Iterable[Sequence[TableCell]]) -> None:
    """Prints rows in columns at their full width: a table fitted to a narrow log would cut verdicts short."""
    table = Table.grid(padding=(0, 3))
    for row in rows:
        table.add_row(*(_cell(console, cell) for cell in row))
    for segments in console.render_lines(table, console.options.update_width(1 << 15), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _cell(console: Console, cell: TableCell) -> Text:
    pieces = [(cell, "")] if isinstance(cell, str) else [cell] if isinstance(cell, tuple) else cell
    return Text.assemble(*(_text(console, one_line(text), style) for text, style in pieces))


def _text(console: Console, text: str, style: str) -> Text:
    return Text(for_log(text).encode(console.encoding, "backslashreplace").decode(console.encoding), style=style)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(words: Iterable[object], most: int = 12) -> str:
    """`a, b and c`, each once, and cut short where there are many."""
    names = list(dict.fromkeys(map(str, words)))
    if len(names) > most + 1:
        names[most:] = [f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:,.0f} min"
