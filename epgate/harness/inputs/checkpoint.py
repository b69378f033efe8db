"""What `--checkpoint` names: a Hugging Face folder of safetensors files, or one such file."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import MIB, check_file, decode, parse_json, read_bytes, reading, shown
from epgate.harness.inputs.layer_weights import EXPERT_NAME
from epgate.harness.inputs.tensor_files import parsing

_INDEX = "model.safetensors.index.json"


class Checkpoint:
    """Only the files that hold the chosen layer are opened, so the others need not be there."""

    def __init__(self, path: Path) -> None:
        self._open = cache(_opened)
        if (path / _INDEX).is_file():
            with reading(Path(_INDEX)):
                index = parse_json(decode(read_bytes(path / _INDEX, 256 * MIB)))
                files = index.get("weight_map") if isinstance(index, dict) else None
                if not (isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
                    raise UsageError("it has no weight_map from tensors' names to files")
            self._files = {name: path / file for name, file in files.items()}
            return
        path.stat()
        if not (found := sorted(path.glob("[!.]*.safetensors")) if path.is_dir() else [path]):
            raise UsageError("the folder holds no .safetensors file, and no other sort of checkpoint is read")
        self._files = {}
        for file in found:
            for name in self._open(file).keys():  # noqa: SIM118 (not a dict)
                if (other := self._files.setdefault(name, file)) != file:
                    raise UsageError(f"{shown(name)} is in both {other.name} and {file.name}; name one file")

    def names(self) -> Iterable[str]:
        return self._files

    def shape(self, name: str) -> Sequence[int]:
        with parsing(".safetensors"):
            shape: list[int] = self._open(self._files[name]).get_slice(name).get_shape()
        return shape

    def read(self, name: str, at: int | None = None) -> Tensor:
        file = self._open(self._files[name])
        with parsing(".safetensors"):
            tensor: Tensor = file.get_tensor(name) if at is None else file.get_slice(name)[at]
        return tensor


def _opened(file: Path) -> Any:
    with reading(Path(file.name)):
        check_file(file)
        with parsing(".safetensors"):
            return safe_open(file, "pt")


def find_layer(names: Iterable[str], layer: int | None) -> tuple[str, int | None]:
    """What the names of one MoE layer's tensors start with, and that layer's number if they have one."""
    prefixes = {name[: found.start()] for name in names if (found := EXPERT_NAME.search(name))}
    # Multi-token prediction numbers its layers apart, and a shared expert may be laid out as routed ones are.
    prefixes = {prefix for prefix in prefixes if not re.search(r"(^|\.)(mtp|shared_)", prefix)} or prefixes
    numbers = {prefix: _number_in(prefix) for prefix in prefixes}
    chosen = sorted(prefix for prefix, number in numbers.items() if layer is None or number in (layer, None))
    if len(chosen) == 1 or not prefixes:
        prefix = chosen[0] if chosen else ""
        return prefix, numbers.get(prefix)
    if layer is not None and chosen:
        raise UsageError(f"layer {layer} has experts under both {shown(chosen[0])} and {shown(chosen[1])}")
    known = sorted({number for number in numbers.values() if number is not None})
    listed = ", ".join(map(str, known)) if len(known) < 6 else f"{known[0]}, {known[1]}, ..., {known[-1]}"
    problem = "choose one with --layer" if layer is None else f"layer {layer} is not among them"
    raise UsageError(f"it has experts in the layers {listed or shown(chosen)}: {problem}")


def _number_in(prefix: str) -> int | None:
    numbers = re.findall(r"\.(\d{1,6})(?=\.)", f".{prefix}")
    return int(numbers[-1]) if numbers else None
