"""A report as a list of blocks, which `terminal`, `markdown` and `page` each print in their own way."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from epgate.harness.review.coverage import State


@dataclass(frozen=True)
class Code:
    """A name or value that is shown just as it was written."""

    text: str


@dataclass(frozen=True)
class Tag:
    """Words in the colour of a state."""

    text: str
    state: State


Span = str | Code | Tag
Line = Sequence[Span]


@dataclass(frozen=True)
class Banner:
    """A verdict."""

    text: str
    state: State


@dataclass(frozen=True)
class Heading:
    line: Line
    level: int = 1


@dataclass(frozen=True)
class Paragraph:
    line: Line
    quiet: bool = False


@dataclass(frozen=True)
class Facts:
    rows: Sequence[tuple[str, Line]]


@dataclass(frozen=True)
class Table:
    heads: Sequence[str]
    rows: Sequence[Sequence[Line]]


@dataclass(frozen=True)
class Item:
    """A line, with the text that explains it and a command that follows from it."""

    line: Line
    quote: str | None = None
    command: tuple[str, str] | None = None  # what it does, and its words


@dataclass(frozen=True)
class Fold:
    """Detail that is shown on request."""

    title: str
    blocks: Sequence["Block"]
    bulky: bool = False  # too long for a comment on a pull request


Block = Banner | Heading | Paragraph | Facts | Table | Item | Fold


def joined(lines: Iterable[Line], separator: str = ", ") -> list[Span]:
    return [span for line in lines for span in (separator, *line)][1:]


def punctuated(line: Line) -> Iterator[Span]:
    """For plain text, where a tag has no outline: a lone space beside one becomes a comma or a colon."""
    for before, span, after in zip([None, *line], line, [*line[1:], None], strict=False):
        tags = isinstance(before, Tag) + isinstance(after, Tag)
        yield (" ", ": ", ", ")[tags] if span == " " else span
