"""The options that `run` and `plan` share, and their defaults from `[tool.epgate]`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from epgate.harness.errors import UsageError
from epgate.harness.inputs.project import project_defaults
from epgate.harness.run.request import DEFAULT_OUT, DEFAULT_TIMEOUT, DEFAULT_TOKENS, Request


def _option(name: str, metavar: str, text: str, default: object = False) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=default and str(default))  # type: ignore[arg-type]


Subjects = Annotated[list[str] | None, _option("--subject", "NAME|FILE.py:Class|module:Class", "What to measure.")]
Worlds = Annotated[list[int] | None, _option("--world", "N", "Ranks, from 1 to 64.", "8 and 16")]
Gates = Annotated[list[str] | None, _option("--gate", "NAME", "Only these gates.")]
Routings = Annotated[list[str] | None, _option("--routing", "NAME|FILE", "Only these routings, traces or load tables.")]
Model = Annotated[str | None, _option("--model", "PRESET|config.json", "The geometry.", "a small one")]
Device = Annotated[str | None, _option("--device", "cpu|cuda", "Where the subject runs.", "cpu")]
Tokens = Annotated[int | None, _option("--tokens", "N", "The most tokens on a rank.", DEFAULT_TOKENS)]
Options = Annotated[list[str] | None, _option("--option", "NAME=VALUE", "A keyword for the subject's constructor.")]
Seed = Annotated[int | None, _option("--seed", "N", "Of every input.", "0")]
Soak = Annotated[int | None, _option("--soak", "ROUNDS", "Further rounds for the sequence gates.")]
Timeout = Annotated[float | None, _option("--timeout", "SECONDS", "The deadline for one case.", DEFAULT_TIMEOUT)]
Shrink = Annotated[float | None, _option("--shrink", "SECONDS", "Time to spend cutting a failure down.", "10")]
Out = Annotated[Path | None, _option("--out", "DIR", "Where receipts go.", DEFAULT_OUT)]
Key = Annotated[str | None, _option("--key", "FILE", "A private key or signer URI.", "EPGATE_KEY, or a local key")]
JUnit = Annotated[Path | None, _option("--junit", "FILE", "Also write JUnit XML.")]


def parse_options(pairs: list[str] | None) -> dict[str, Any]:
    """A value is JSON where it reads as JSON, and otherwise text."""

    def finite(text: str) -> float:
        if not math.isfinite(number := float(text)):
            raise ValueError(text)
        return number

    options = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not (equals and name.isidentifier()):
            raise UsageError(f"--option {pair!r} is not of the form NAME=VALUE.")
        try:
            options[name] = json.loads(text, parse_constant=finite, parse_float=finite)
        except ValueError:
            options[name] = text
    return options


def make_request(**given: Any) -> Request:
    """The command line wins over the project's defaults, one option at a time."""
    stated = {name: value for name, value in given.items() if value is not None and value not in ([], {})}
    return Request(**{**project_defaults(Path.cwd(), "subjects" in stated), **stated})
