"""Keeps a subject's words from being read as anything but words."""

import re

from rich.console import Console
from rich.text import Text

from epgate.receipts.schema import Verdict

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
    """Every line is marked, so that none can pass for one of ours."""
    return "\n".join(f"{indent}| {line}" for line in inert(text).split("\n"))


def say(console: Console, text: str = "", style: str = "") -> None:
    """Never wrapped, so that a command can be pasted."""
    encoded = for_log(text).encode(console.encoding, "backslashreplace").decode(console.encoding)
    console.print(Text(encoded, style=style), soft_wrap=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
