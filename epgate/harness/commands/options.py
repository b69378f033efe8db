"""Turns the fields of a `Request` into the options of a command."""

import functools
import inspect
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from epgate.harness.errors import UsageError
from epgate.harness.run.request import OPTIONS, Request

Command = Callable[..., None]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JUnit = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")]
Policy = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Measure what it requires and --out lacks, and exit as `verify` then would."),
]
Root = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The checkout to judge, where the policy comes from another one.")
]


def request_options(*names: str) -> Callable[[Command], Command]:
    """Gives a command these options, or all. It gets those that the user gave as its `**given`."""
    types = get_type_hints(Request) | {"options": list[str]}

    def parameter(name: str) -> inspect.Parameter:
        about = OPTIONS[name].metadata
        option = typer.Option(
            f"--{about['flag']}",
            metavar=about["metavar"] or None,
            help=about["help"],
            show_default=about["default"] or False,
        )
        annotation = Annotated[types[name] | None, option]  # type: ignore[valid-type]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**arguments: Any) -> None:
            given = {name: value for name, value in arguments.items() if value not in (None, [])}
            if "options" in given:
                given["options"] = parse_options(given["options"])
            command(**given)

        *own, _ = inspect.signature(command, eval_str=True).parameters.values()
        signature = inspect.Signature([*own, *map(parameter, names or OPTIONS)])
        vars(with_options)["__signature__"] = signature
        with_options.__annotations__ = {name: one.annotation for name, one in signature.parameters.items()}
        return with_options

    return decorate


def parse_options(pairs: list[str]) -> dict[str, Any]:
    """A value is JSON where it reads as JSON, and otherwise text."""

    def finite(text: str) -> float:
        if not math.isfinite(number := float(text)):
            raise ValueError(text)
        return number

    options = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (equals and name.isidentifier()):
            raise UsageError(f"--option {pair!r} is not of the form NAME=VALUE.")
        try:
            options[name] = json.loads(text, parse_constant=finite, parse_float=finite)
        except ValueError:
            options[name] = text
    return options
