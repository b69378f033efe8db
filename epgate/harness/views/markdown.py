"""A document for a pull request or a job summary. Words that could be taken for markup appear only as code."""

import re
from collections.abc import Iterable, Iterator, Sequence

from epgate.harness.review.coverage import State
from epgate.harness.views import document
from epgate.harness.views.document import Block, Line, Span
from epgate.harness.views.text import for_log, one_line

MOST_CHARACTERS = 60_000  # GitHub refuses a comment of over 65,536
MARKS: dict[State, str] = {
    "passed": "✅",
    "failed": "❌",
    "not_measured": "⚠️",
    "waived": "🟣",
    "past_limit": "⚪",
    "not_required": "⚪",
}
# Text in which no dialect finds markup, a link, a mention or an emoji.
_PLAIN = re.compile(r"(?:[A-Za-z0-9 ,;=+()'-]|[.:](?= |$)|(?<=\d)[.:](?=\d)|(?<=[a-z0-9])_(?=[a-z0-9]))*")
_CUT = "*The rest is left out for its length. The HTML page has it all.*"


def render(blocks: Sequence[Block]) -> str:
    parts = list(_parts(blocks))
    if _length(parts) > MOST_CHARACTERS:
        parts = list(_parts([block for block in blocks if not isinstance(block, document.Fold)]))
        while _length(parts) > MOST_CHARACTERS:
            parts.pop()
        parts.append(_CUT)
    return "\n\n".join(parts) + "\n"


def _length(parts: list[str]) -> int:
    return sum(len(part) + 2 for part in parts)


def _parts(blocks: Sequence[Block]) -> Iterator[str]:
    for at, block in enumerate(blocks):
        match block:
            case document.Banner(text, state):
                yield f"{'##' if at == 0 else '####'} {MARKS[state]} {_span(text)}"
            case document.Heading(line, level):
                yield f"{'#' * (level + 2)} {_line(line)}"
            case document.Paragraph(line, quiet):
                yield f"> {_line(line)}" if quiet else _line(line)
            case document.Facts(rows):
                yield "\n".join(f"- {_span(name)}: {_line(line)}" for name, line in rows)
            case document.Table(heads, rows):
                lines = [_row(map(_span, heads)), _row("---" for _ in heads), *(_row(map(_line, row)) for row in rows)]
                yield "\n".join(lines)
            case document.Item(line, quote, command):
                text = "\n\n".join(filter(None, [quote, command and ": ".join(command)]))
                yield _line(line) + (f"\n\n{_fenced(text)}" if text else "")
            case document.Fold(title, inner, bulky=False):
                yield "\n\n".join([f"<details><summary>{title}</summary>", *_parts(inner), "</details>"])


def _line(line: Line) -> str:
    return "".join(map(_span, document.punctuated(line)))


def _span(span: Span) -> str:
    if isinstance(span, document.Tag):
        return f"{MARKS[span.state]} {_span(span.text)}"
    if isinstance(span, str) and _PLAIN.fullmatch(span):
        return span
    text = span if isinstance(span, str) else span.text
    fence, pad = _fence(text, 1), " " if "`" in text or not text else ""
    return f"{fence}{pad}{for_log(one_line(text))}{pad}{fence}"


def _fenced(text: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}text\n{for_log(text)}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cell.replace('|', '¦') for cell in cells)} |"
