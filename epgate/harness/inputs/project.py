"""A run's options from outside the command line: `[tool.epgate]`, or the keywords of the Python API."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import MIB, decode, read_bytes, reading
from epgate.harness.provenance.places import find_module
from epgate.harness.run.request import ALL_TOKENS, OPTIONS, Request
from epgate.receipts.policy import unknown

# An option goes by its field's name, or by its flag.
_SPELLINGS = {spelling: name for name, option in OPTIONS.items() for spelling in (name, option.metadata["flag"])}
_FINITE = ConfigDict(allow_inf_nan=False)


def make_request(**given: Any) -> Request:
    """The request for some options, with the project's defaults for the others."""
    stated = {name: value for name, value in given.items() if value not in (None, [], {})}
    defaults = project_defaults(Path.cwd(), "subjects" in stated)
    if "capture" in stated:  # it has its own routing and size
        defaults = {
            name: value for name, value in defaults.items() if name not in ("gates", "routings", "share", "soak")
        }
    whole = {"tokens": [ALL_TOKENS]} if "capture" in defaults | stated else {}
    return Request(**{**defaults, **whole, **stated})


def project_defaults(folder: Path, other_subjects: bool = False) -> dict[str, Any]:
    """The options in the nearest pyproject.toml. Its `options` are for its own subjects, not for other ones."""
    path = next((file for up in (folder, *folder.parents) if (file := up / "pyproject.toml").is_file()), None)
    if path is None:
        return {}
    with reading(path):
        # A file that does not mention epgate is none of its business, whatever is wrong with it.
        if b"epgate" not in path.read_bytes().replace(b"\0", b""):
            return {}
        try:
            tools = tomllib.loads(decode(read_bytes(path, MIB))).get("tool")
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"it is not valid TOML: {error}") from None
        found = read_options(tools.get("epgate", {}) if isinstance(tools, dict) else {}, [path.parent], "[tool.epgate]")
    if other_subjects:
        found.pop("options", None)
    return found


def read_options(given: object, bases: Sequence[Path], source: str) -> dict[str, Any]:
    """The given options as fields of a Request. A relative path starts from the first of `bases` that has it."""
    if not isinstance(given, dict):
        raise UsageError(f"{source} must be a table.")
    found: dict[str, Any] = {}
    for key, value in given.items():
        if (name := _SPELLINGS.get(key)) is None:
            raise UsageError(f"{source}: {unknown('key', key, list(OPTIONS))}.")
        if name in found:
            raise UsageError(f"{source}: give {name} or {OPTIONS[name].metadata['flag']}, not both.")
        try:
            found[name] = TypeAdapter(Request.__annotations__[name], config=_FINITE).validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ")
            raise UsageError(f"{source}: {key} = {problem['input']!r:.60}: {cause}.") from None
    for name, locate in (("subjects", _subject), ("routings", _file)):
        if name in found:
            found[name] = [locate(text, bases) for text in found[name]]
    for name in found.keys() & {"model", "key", "capture", "checkpoint"}:
        found[name] = _file(found[name], bases)
    if "out" in found:
        found["out"] = Path(_from_here(bases[0] / os.path.expanduser(found["out"])))
    return found


def _subject(text: str, bases: Sequence[Path]) -> str:
    where, colon, entry = text.rpartition(":")
    if colon and not where.endswith(".py") and not find_module(where, ["."]):
        module = find_module(where, [str(base) for base in bases if not where.startswith("epgate.")])
        where = str(module or where)
    return f"{_file(where, bases)}:{entry}" if colon else text


def _file(text: str, bases: Sequence[Path]) -> str:
    """The path of the file that `text` names under one of `bases`, or else `text` itself."""
    paths = (base / text for base in bases if base != Path.cwd())
    path = next((path for path in paths if os.path.isfile(path) or os.path.isfile(path / "config.json")), None)
    return _from_here(path) if path else text


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
