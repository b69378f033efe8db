"""A failing case as a safetensors file. Its header says what ran; its tensors, if any, are the whole input."""

import importlib
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.catalogue import Gate
from epgate.gates.inputs.held import Tensors
from epgate.gates.inputs.own_checks import OWN_CHECKS
from epgate.gates.inputs.saved import BY_EXPERT, layout
from epgate.harness.errors import UsageError
from epgate.harness.run.signing import create
from epgate.subjects.declaration import Declaration

MAX_BYTES = 256 << 20
MODULE = "epgate.gates.inputs.saved"
# The sorts of batch that each kind takes.
_BATCHES = {
    **dict.fromkeys(("transport", "combine"), ("scripted",)),
    **{kind: (kind,) for kind in ("experts", "wgrad", "router", "block")},
    "layer": ("experts",),
    "redundant": ("experts", "scripted"),
}


class Header(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    format: Literal[1, 2] = 2
    subject: str
    kind: str
    options: dict[str, Any]
    device: Literal["cpu", "cuda"]
    world: int = Field(ge=1)
    on_ranks: bool
    gate: str
    seed: NonNegativeInt
    case: Case
    reason: str

    def reading(self, path: Path) -> Case:
        """The case that takes its input from the tensors in this file."""
        return replace(self.case, params={**self.case.params, "file": str(path.resolve())})

    def cases(self, gate: Gate, declared: Declaration, device: str) -> list[Case]:
        """What to run for a file without tensors, whose input its gate makes from the seed.

        The gates that wrote format 1 took other parameters. Such a case is the one that has its label today, at the
        saved sizes; where none has, it is every case of its gate under its routing.
        """
        if self.format == 2:
            return [self.case]
        draw = self.case.draw
        routing = draw.routing if gate.routings is None or draw.routing in gate.routings else gate.routings[0]
        from_file = (draw,) if draw.ids is not None or draw.load is not None else ()
        builder = CaseBuilder(self.case.geometry, self.world, device, declared, routing, from_file)
        listed: list[Case] = list(importlib.import_module(f"epgate.gates.{gate.module}").cases(builder))
        same = [replace(self.case, params=case.params) for case in listed if case.label == self.case.label]
        world = self.world if self.on_ranks else None
        return same or [case for case in listed if not declared.limits.excludes(case.geometry, world, device)]


def write_case(folder: Path, header: Header, tensors: Tensors) -> Path:
    data = save({name: tensor.contiguous() for name, tensor in tensors.items()}, {"epgate": header.model_dump_json()})
    folder.mkdir(parents=True, exist_ok=True)
    while not create(path := folder / f"{header.gate}-{secrets.token_hex(4)}.safetensors", data, 0o644):
        pass
    return path


def read_case(path: Path) -> tuple[Header, Tensors]:
    try:
        if path.stat().st_size > 2 * MAX_BYTES:
            raise UsageError(f"{path} is over the limit of {2 * MAX_BYTES >> 20} MiB for a saved case.")
        with safe_open(path, "pt") as file:
            header = Header.model_validate_json((file.metadata() or {}).get("epgate", "{}"))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"{path} cannot be read as a safetensors file: {error}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise UsageError(f"{path} is no saved case that this version can read: {field}: {problem['msg']}.") from None
    if problem_found := _inconsistency(header, tensors):
        raise UsageError(f"{path} is damaged: {problem_found}.")
    return header, tensors


def _inconsistency(header: Header, tensors: Tensors) -> str | None:
    geometry = header.case.geometry
    if min(geometry.sizes.values()) < 1 or geometry.experts % header.world:
        return f"its geometry does not fit a world of {header.world}"
    if not tensors:
        return None
    params, count = header.case.params, tensors["ranks"].numel() if "ranks" in tensors else 0
    if not {"exact", "literal"} <= params.keys() or params.get("batch", "scripted") not in _BATCHES.get(
        header.kind, ()
    ):
        return "its header does not describe its tensors"
    if params.get("checked_by") not in (None, *OWN_CHECKS):
        return f"checked_by must be one of {', '.join(OWN_CHECKS)}"
    due = layout(count, geometry, params)
    for stack in (stack for stack in BY_EXPERT if stack in due and stack not in tensors):
        (_, *shape), dtype = due.pop(stack)
        due |= {name: (tuple(shape), dtype) for name in tensors if name.startswith(f"{stack}.")}
    for name, (size, dtype) in due.items():
        if name not in tensors or (tensors[name].shape, tensors[name].dtype) != (size, dtype):
            return f"{name} must be {dtype} {list(size)}"
    ranks, ids = tensors["ranks"], tensors.get("expert_ids")
    if ((ranks < 0) | (ranks >= header.world)).any() or (ranks.diff() < 0).any():
        return f"ranks must be sorted, and below {header.world}"
    if ids is None:
        return None
    if ((ids < -1) | (ids >= geometry.experts)).any():
        return f"expert_ids must be from -1 to {geometry.experts - 1}"
    if params.get("batch") == "experts":
        stacks = [stack for stack in BY_EXPERT if stack in layout(0, geometry, params) and stack not in tensors]
        names = (f"{stack}.{expert}" for stack in stacks for expert in ids[ids >= 0].unique().tolist())
        return next((f"{name} is missing" for name in names if name not in tensors), None)
    return None
