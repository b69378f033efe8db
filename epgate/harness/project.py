"""Defaults for `run` and `plan`, from `[tool.epgate]` in the nearest pyproject.toml."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from epgate.harness.errors import UsageError

_ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class _Table(BaseModel):
    """Its keys are the command's options."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    subjects: Annotated[list[str], _ONE_OR_MANY] = Field([], alias="subject")
    worlds: Annotated[list[int], _ONE_OR_MANY] = Field([], alias="world")
    gates: Annotated[list[str], _ONE_OR_MANY] = Field([], alias="gate")
    routings: Annotated[list[str], _ONE_OR_MANY] = Field([], alias="routing")
    options: dict[str, JsonValue] = Field({}, alias="option")
    model: str = ""
    device: str = ""
    tokens: int = 0
    seed: int = 0
    soak: int = 0
    timeout: float = 0
    shrink: float = 0
    out: str = ""
    key: str = ""


def project_defaults(folder: Path, other_subjects: bool = False) -> dict[str, Any]:
    """As fields of a Request. Options belong to the project's subjects, so they go with `other_subjects`."""
    path = next((file for up in (folder, *folder.parents) if (file := up / "pyproject.toml").is_file()), None)
    if path is None:
        return {}
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(text).get("tool", {}).get("epgate", {}) if "epgate" in text else {}
        found = _Table.model_validate(table).model_dump(exclude_unset=True)
    except ValidationError as error:
        problem = error.errors()[0]
        keys = ", ".join(field.alias or name for name, field in _Table.model_fields.items())
        cause = f"no such key; choose from {keys}" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise UsageError(f"{path}: [tool.epgate] {'.'.join(map(str, problem['loc']))}: {cause}.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None

    def beside(text: str, always: bool = False) -> str:
        """A path in the table is relative to its file; a name stays a name."""
        file, colon, rest = text.rpartition(":") if ".py:" in text else (text, "", "")
        is_path = always or (path.parent / file).is_file() or (path.parent / file / "config.json").is_file()
        return os.path.relpath(path.parent / file, folder) + colon + rest if is_path else text

    for name in found.keys() & {"subjects", "routings"}:
        found[name] = [beside(text) for text in found[name]]
    for name in found.keys() & {"model", "key"}:
        found[name] = beside(found[name])
    if "out" in found:
        found["out"] = Path(beside(found["out"], always=True))
    if other_subjects:
        found.pop("options", None)
    return found
