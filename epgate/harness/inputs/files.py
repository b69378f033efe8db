"""Bytes, text and JSON as people really save them. Errors say the cause; `reading` adds the file's name."""

import codecs
import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from epgate.harness.errors import UsageError

MIB = 1 << 20


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror or error}") from None


def shown(value: object) -> str:
    """A value from a user's file, cut short and with control characters escaped."""
    return reprlib.repr(value)


def not_a_number(value: object) -> str:
    """A value that stands where a number must, in JSON's words."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return f"the text {shown(value)}" if isinstance(value, str) else shown(value)


def read_bytes(path: Path, most: int) -> bytes:
    check_file(path, most)
    return path.read_bytes()


def check_file(path: Path, most: float = math.inf) -> None:
    size = path.stat().st_size
    if not path.is_file():
        raise UsageError("this is a folder, not a file" if path.is_dir() else "this is not a regular file")
    if size > most:
        raise UsageError(f"the file has {size:,} bytes, and the limit is {most // MIB} MiB")
    with path.open("rb") as file:
        data = file.read(64)
    if not data:
        raise UsageError("the file is empty")
    if data.startswith(b"version https://git-lfs"):
        raise UsageError("this is a Git LFS pointer, not the file itself; run `git lfs pull`")


def decode(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark, and with any line ends."""
    encoding = json.detect_encoding(data)
    try:
        # Only ASCII keys and numbers are read, so a note saved in a legacy code page does no harm.
        text = data.decode(encoding, "replace" if encoding.startswith("utf-8") else "strict")
    except UnicodeDecodeError as error:
        raise UsageError(f"the file starts as {encoding} text, but byte {error.start} is not") from None
    if "\0" in text:
        raise UsageError("the file is binary, not JSON text")
    # Files joined with `cat` have a mark at the start of each part.
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\n" + codecs.BOM_UTF8.decode(), "\n")
    if not text or text.isspace():
        raise UsageError("the file is empty")
    if re.match(r"\s*```", text):
        raise UsageError("the file starts with a Markdown code fence; remove its ``` lines")
    return text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise UsageError(f"{shown(key)} is given twice, as {shown(value)} and as {shown(found[key])}")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def parse_json(text: str, line: int | None = None) -> Any:
    """A whole document, or the given line of a JSON Lines file."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 10, 0) : error.pos + 10]
        place = f"line {line or error.lineno}, column {error.colno}"
        cause = error.msg
        if re.search(r",\s*[\]}]$", text[max(error.pos - 200, 0) : error.pos + 1]):
            cause = "a comma before a closing bracket"
        elif text.startswith(("//", "/*", "#"), error.pos):
            cause = "JSON has no comments"
        elif not (character := text[error.pos : error.pos + 1]).isascii():
            cause = f"a {unicodedata.name(character, 'stray character').lower()}; retype it in plain ASCII"
        raise UsageError(f"{place}: not valid JSON near {near!r}: {cause}") from None
    except (ValueError, RecursionError) as error:
        cause = "the JSON is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise UsageError(f"line {line}: {cause}" if line else cause) from None


def whole(value: object) -> int | None:
    """The value as an integer, if it is one or is a float that equals one."""
    if type(value) is int:
        return value
    return int(value) if type(value) is float and value.is_integer() else None
