"""The policy file: whose signature counts, and which modes must have passed."""

import difflib
import re
import tomllib
from collections.abc import Collection
from datetime import date, timedelta
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError
from pydantic_core import ErrorDetails

from epgate.receipts.errors import BadPolicy
from epgate.receipts.schema import Record, Sha256, Topology

T = TypeVar("T")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
# Names that people reach for, and ours.
_MEANT = {
    "gate": "gates",
    "max_tokens": "tokens",
    "max_age_days": "max_age",
    "keys": "trust",
    "limits": "accept_limits",
    "gates": "gate",
    "routings": "routing",
    "expires": "until",
    "waivers": "waive",
}


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _some(values: tuple[T, ...]) -> tuple[T, ...]:
    if not values:
        raise ValueError("an empty list says nothing; name at least one, or leave the key out")
    return tuple(value for at, value in enumerate(values) if value not in values[:at])


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a whole number")
    return value


def _duration(value: object) -> timedelta:
    match = re.fullmatch(r"\s*(\d{1,6}(?:\.\d+)?)\s*([a-z]+)\s*", value.lower()) if isinstance(value, str) else None
    unit = _UNITS.get(match[2][0], "") if match else ""
    if not match or not unit.startswith(match[2]) or not float(match[1]):
        raise ValueError('give a positive number and a unit, such as "30d", "12h" or "2 weeks"')
    return timedelta(**{unit: float(match[1])})


def _day(value: object) -> object:
    if type(value) is not date and not (isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value)):
        raise ValueError("give a day, such as 2027-03-01")
    return value


def _said(text: str) -> str:
    if not text.strip():
        raise ValueError("say why the failure is accepted")
    return text.strip()


Many = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Some = Annotated[tuple[T, ...], BeforeValidator(_listed), AfterValidator(_some)]
Whole = Annotated[int, BeforeValidator(_no_flag)]
Count = Annotated[Whole, Field(gt=0)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Age = Annotated[timedelta, BeforeValidator(_duration)]


class Rule(Record):
    """One `[[require]]` table. Where a key takes a list, every item is required."""

    subject: Text
    world: Some[Count] | None = None
    device: Some[Literal["cpu", "cuda"]] = ("cpu",)
    gates: Some[Text] | None = None
    routing: Some[Text] | None = None
    direction: Some[Literal["forward", "backward"]] | None = None
    model: Some[Text] | None = None
    activation: Some[Text] | None = None
    format: Some[Text] | None = None
    share: Count | None = None
    tokens: Some[Count] | None = None
    topology: Some[Topology] | None = None
    nodes: Count | None = None
    gpu: Some[Text] | None = None
    backend: Text | None = None
    wire: Text | None = None
    options: dict[str, JsonValue] = {}
    torch: Text | None = None
    libraries: dict[str, Text] = {}
    kind: Text | None = None
    reduction: Text | None = None
    features: Many[Text] = ()
    accept_limits: Many[Text] = ()
    capacity: dict[str, JsonValue] | None = None
    max_age: Age | None = None


class Waiver(Record):
    """One `[[waive]]` table: a measured failure of one gate that is accepted until a day."""

    subject: Text
    gate: Text
    routing: Some[Text] | None = None
    reason: Annotated[Text, AfterValidator(_said)]
    until: Annotated[date, BeforeValidator(_day)]


class Policy(Record):
    trust: Some[Text]
    require: Some[Rule]
    max_age: Age | None = None
    accept_suites: Many[Sha256] = ()
    ignore_variables: Many[Text] = ()
    ignore_patches: Many[Text] = ()
    waive: Many[Waiver] = ()


def parse_policy(text: str) -> Policy:
    """Raises `BadPolicy`, with every mistake named."""
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        pasted = "; it holds a no-break space or a curly quote" if re.search("[\xa0\u2018-\u201d]", text) else ""
        raise BadPolicy(f"it is not valid TOML: {error}{pasted}") from None
    if not data:
        raise BadPolicy("it is empty, and an empty policy admits nothing; it needs `trust` and a [[require]] table")
    try:
        return Policy.model_validate(data)
    except ValidationError as error:
        raise BadPolicy("; ".join(map(_explain, error.errors()[:8]))) from None


def unknown(what: str, name: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(name.lower(), choices, n=1)
    meant = _MEANT[name] if _MEANT.get(name) in choices else close[0] if close else None
    hint = f"did you mean {meant!r}? " if meant else ""
    return f"unknown {what} {name!r} ({hint}choices: {', '.join(choices)})"


def _explain(error: ErrorDetails) -> str:
    path = list(error["loc"])
    table, prefix = Policy.model_fields, ""
    if path[0] in ("require", "waive") and len(path) > 2:
        table = Rule.model_fields if path[0] == "require" else Waiver.model_fields
        prefix, path = f"[[{path[0]}]] {int(path[1]) + 1}: ", path[2:]
    key = str(path[0])
    if error["type"] == "extra_forbidden":
        if prefix and key in Policy.model_fields:
            return f"{prefix}`{key}` belongs above the first [[require]]" + " and [[waive]]" * (
                table is Waiver.model_fields
            )
        return prefix + unknown("key", key, list(table))
    if error["type"] == "missing":
        return "there is no [[require]] table, so it admits nothing" if key == "require" else f"{prefix}no `{key}`"
    return f"{prefix}{key} = {error['input']!r:.60}: {error['msg'].removeprefix('Value error, ')}"
