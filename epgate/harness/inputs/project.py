"""A run's settings from outside the command line: `[tool.epgate]`, or the keywords of the Python API."""

import os
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import MIB, decode, read_bytes, reading
from epgate.harness.provenance.places import find_module
from epgate.receipts.policy import Whole, unknown

T = TypeVar("T")
_Many = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list | tuple | range) else [value])]
_Text = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]


class _Settings(BaseModel):
    """Named as in a Request, or as the command's options. Only those that are given are passed on."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, populate_by_name=True)

    subjects: _Many[_Text] = Field([], alias="subject")
    worlds: _Many[Whole] = Field([], alias="world")
    gates: _Many[str] = Field([], alias="gate")
    routings: _Many[_Text] = Field([], alias="routing")
    options: dict[str, JsonValue] = Field({}, alias="option")
    model: _Text = ""
    device: str = ""
    tokens: Whole = 0
    seed: Whole = 0
    soak: Whole = 0
    timeout: float = 0
    shrink: float = 0
    out: _Text = ""
    key: _Text = ""


def project_defaults(folder: Path, other_subjects: bool = False) -> dict[str, Any]:
    """From the nearest pyproject.toml. Options belong to the project's subjects, so they go with `other_subjects`."""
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
        found = read_settings(
            tools.get("epgate", {}) if isinstance(tools, dict) else {}, [path.parent], "[tool.epgate]"
        )
    if other_subjects:
        found.pop("options", None)
    return found


def read_settings(given: object, bases: Sequence[Path], source: str) -> dict[str, Any]:
    """As fields of a Request. A relative path starts from the first of `bases` that has it."""
    try:
        found = _Settings.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = error.errors()[0]
        if not problem["loc"]:
            raise UsageError(f"{source} must be a table.") from None
        key = str(problem["loc"][0])
        if problem["type"] != "extra_forbidden":
            cause = f"{key} = {problem['input']!r:.60}: {problem['msg'].removeprefix('Value error, ')}"
        elif key in _Settings.model_fields:
            cause = f"give {key} or {_Settings.model_fields[key].alias}, not both"
        else:
            cause = unknown("key", key, list(_Settings.model_fields))
        raise UsageError(f"{source}: {cause}.") from None
    for name, locate in (("subjects", _subject), ("routings", _file)):
        if name in found:
            found[name] = [locate(text, bases) for text in found[name]]
    for name in found.keys() & {"model", "key"}:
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
    """A name that is no file stays a name."""
    paths = (base / text for base in bases if base != Path.cwd())
    path = next((path for path in paths if os.path.isfile(path) or os.path.isfile(path / "config.json")), None)
    return _from_here(path) if path else text


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
