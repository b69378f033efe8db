"""Reads one layer's experts from a safetensors checkpoint that stores each expert's projections separately."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from epgate.subjects.protocols import Geometry
from epgate.subjects.redundant.contract import Traits, check_tensor, check_traits

# Gate, up and down. In Mixtral's names the down projection is the second.
_NAMINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def read_experts(
    checkpoint: str | Path, prefix: str, geometry: Geometry, experts: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """These experts as BF16 [n,2I,H], gate half first, and [n,H,I], on the CPU. No other tensor is read.

    checkpoint: a `.safetensors` file, or a folder of shards. A `config.json` beside them is checked too.
    prefix: what comes before the expert's number, such as "model.layers.3.mlp.experts".
    """
    path = Path(checkpoint)
    folder = path if path.is_dir() else path.parent
    stem = prefix.rstrip(".") + "."
    files = _locate(_shards(path), stem)
    if not files:
        raise ValueError(f"{path} has no tensor whose name starts with {stem!r}")
    _check_config(folder / "config.json")
    naming = _check_names([name.removeprefix(stem) for name in files], stem, geometry.experts)
    hidden, intermediate = geometry.hidden, geometry.intermediate
    w_gate_up = torch.empty(len(experts), 2 * intermediate, hidden, dtype=torch.bfloat16, device="cpu")
    w_down = w_gate_up.new_empty(len(experts), hidden, intermediate)
    for row, expert in enumerate(experts):
        for projection, into in zip(naming, (*w_gate_up[row].chunk(2), w_down[row]), strict=True):
            name = f"{stem}{expert}.{projection}.weight"
            if name not in files:
                raise ValueError(f"{path} has no tensor {name}")
            with safe_open(files[name], "pt") as shard:
                weight = shard.get_tensor(name)
            check_tensor(name, weight, tuple(into.shape), into.device)
            into.copy_(weight)
    return w_gate_up, w_down


def _shards(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # A folder may hold a second copy of the weights in another form; the index says which files count.
    index = path / "model.safetensors.index.json"
    if not index.is_file():
        return sorted(path.glob("*.safetensors"))
    weight_map = _read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    if outside := [name for name in names if Path(name).name != name]:
        raise ValueError(f"{index} names {outside[0]!r}, which is no file of its own folder")
    return [path / name for name in names]


def _locate(shards: list[Path], stem: str) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in shards:
        try:
            with safe_open(file, "pt") as shard:
                names = shard.keys()
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{file} is no readable safetensors file: {error}") from error
        for name in names:
            if name.startswith(stem) and files.setdefault(name, file) != file:
                raise ValueError(f"{name} is in both {files[name]} and {file}")
    return files


def _check_names(names: list[str], stem: str, experts: int) -> tuple[str, str, str]:
    """The naming in use. All of the layer's tensors are looked at, so that every rank refuses alike."""
    numbers, projections = set(), set()
    for name in sorted(names):
        if not (found := re.fullmatch(r"(\d+)\.(\w+)\.(.+)", name, re.ASCII)):
            raise ValueError(f"{stem}{name} is not of the form NUMBER.PROJECTION.weight; fused tensors are not read")
        number, projection, field = found.groups()
        if field == "bias":
            check_traits(Traits(bias=True))
        if field != "weight":
            check_traits(Traits(quantization=f"the checkpoint has {stem}{name}"))
        numbers.add(int(number))
        projections.add(projection)
    if (held := max(numbers) + 1) > experts:
        raise ValueError(
            f"{stem} holds {held} experts, but the geometry has {experts}; fused shared experts are not supported"
        )
    for naming in _NAMINGS:
        if projections == set(naming):
            return naming
    raise ValueError(f"{stem} has the projections {sorted(projections)}, required {' or '.join(map(str, _NAMINGS))}")


def _check_config(file: Path) -> None:
    if not file.is_file():
        return
    config = _read_json(file)
    for part in (config, config.get("text_config")):
        if isinstance(part, dict):
            quantization = "config.json has a quantization_config" if part.get("quantization_config") else None
            activation = str(part.get("hidden_act") or part.get("hidden_activation") or "silu")
            check_traits(Traits(quantization, activation="silu" if activation == "swish" else activation))


def _read_json(file: Path) -> dict[str, object]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{file} is no readable JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{file} holds no JSON object")
    return content
