"""What `--capture` names: the tensors of one call of a real MoE layer. No code in the file is ever run."""

import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from epgate.gates.core.host_memory import free_host_memory
from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import MIB, check_file, reading, shown, whole
from epgate.harness.inputs.routing_file import X
from epgate.harness.inputs.routing_forms import IDS
from epgate.harness.inputs.stored_weights import PLAIN_FLOATS
from epgate.harness.inputs.tensor_files import MAX_VALUES, parsing, unpickled
from epgate.harness.provenance.digests import sha256_of

SUFFIXES = (".pt", ".pth", ".safetensors")
# What has one entry for each token: its other names, and the axes that follow the tokens'.
_BY_TOKEN = {
    "x": (X, "H"),
    "expert_ids": ((*IDS, "top_k_index", "ids"), "K"),
    "weights": (("topk_weights", "top_k_weights", "topk_weight", "routing_weights"), "K"),
    "logits": (("router_logits",), "E"),
    "output_gradient": (("grad_output",), "H"),
    "expert_outputs": ((), "KH"),
}
_WIDE = ("weights", "logits")  # a subject takes these in FP32, and the other values in BF16
_MOST_NAMES = 1 << 20


class CaptureFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.sizes: dict[str, int] = {}  # by letter: T, and those of H, K and E that the tokens show
        self.narrowed: dict[str, torch.dtype] = {}  # what was rounded to BF16, and from what
        self.by_token: dict[str, Tensor] = {}
        with reading(path):
            check_file(path)
            before, self.sha256 = path.stat(), sha256_of(path)
            self._found = _flattened(_load(path))
            if sum(value.numel() for value in self._tensors().values()) > max(MAX_VALUES, 2 * before.st_size):
                raise UsageError("its tensors are views that stand for far more values than the file holds")
            for name, (aliases, axes) in _BY_TOKEN.items():
                self._take(name, aliases, axes)
            if (path.stat().st_size, path.stat().st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise UsageError("the file changed while it was read")
            if not self.by_token.keys() & {"x", "logits"}:
                raise UsageError(
                    f"a capture holds x, expert_ids and weights, but this holds {shown(list(self._found))}. "
                    "Give a file of ids alone to --routing"
                )
            self.layer, self.experts = self._number("layer"), self._number("num_experts")

    def require(self, kind: str, *names: str) -> None:
        if missing := [name for name in names if name not in self.by_token]:
            held = shown(list(self._found))
            raise UsageError(f"{self.path}: the kind {kind} needs {' and '.join(missing)}, and the file holds {held}")

    def names(self) -> Iterable[str]:
        return self._tensors()

    def shape(self, name: str) -> Sequence[int]:
        return self.read(name).shape

    def read(self, name: str, at: int | None = None) -> Tensor:
        tensor: Tensor = self._found[name].detach()
        return tensor if at is None else tensor[at]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self._found.items() if isinstance(value, Tensor)}

    def _number(self, name: str) -> int | None:
        if (value := self._found.get(name)) is None:
            return None
        number = whole(value.item() if isinstance(value, Tensor) and value.numel() == 1 else value)
        if number is None or not 0 <= number < _MOST_NAMES:
            raise UsageError(f"{name} must be a whole number, not {shown(value)}")
        return number

    def _take(self, name: str, aliases: Sequence[str], axes: str) -> None:
        held = [alias for alias in dict.fromkeys((name, *aliases)) if self._found.get(alias) is not None]
        if len(held) > 1:
            raise UsageError(f"it holds both {held[0]} and {held[1]}; keep the one that is the layer's {name}")
        if not held:
            return
        alias, tensor = held[0], self._found[held[0]]
        if not isinstance(tensor, Tensor):
            raise UsageError(f"{alias} is a {type(tensor).__name__}; save it as one tensor, of one call of one layer")
        if tensor.dim() <= len(axes) or not tensor.numel():
            raise UsageError(f"{alias} is {list(tensor.shape)}, and must be [T,{','.join(axes)}] with no empty axis")
        shape, tensor = list(tensor.shape), tensor.detach().flatten(0, -len(axes) - 1)
        for letter, size in zip(f"T{axes}", tensor.shape, strict=True):
            if (other := self.sizes.setdefault(letter, size)) != size:
                before = " and ".join(self.by_token)
                raise UsageError(f"{alias} is {shape}, so {letter} is {size}, but by {before} it is {other}")
        self.by_token[name] = (_ids(alias, tensor) if name == "expert_ids" else self._values(name, tensor)).contiguous()

    def _values(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.dtype not in PLAIN_FLOATS:
            raise UsageError(f"{name} is {tensor.dtype}; save it as BF16, FP16 or FP32, before any quantisation")
        if name not in _WIDE and tensor.dtype != torch.bfloat16:
            self.narrowed[name] = tensor.dtype
        tensor = tensor.float() if name in _WIDE else tensor.bfloat16()
        # Real padding holds anything, and must harm no other token. The rest has no right answer then.
        if name not in ("x", "logits") and not (finite := tensor.isfinite().flatten(1).all(dim=1)).all():
            raise UsageError(
                f"{name} holds NaN or infinity at token {int(finite.byte().argmin())}; leave such tokens out"
            )
        return tensor.clone()


def _ids(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bool or tensor.is_complex() or tensor.is_floating_point():
        raise UsageError(f"{name} is {tensor.dtype}, and must be integers [T,K]")
    ids = tensor.long()
    ordered = ids.sort(dim=1).values
    for wrong, cause in (
        (ordered < -1, "is negative, and only -1 marks an inactive slot"),
        (ordered >= _MOST_NAMES, "is too large; mark an inactive slot with -1"),
        ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0), "is chosen twice; leave padding tokens out"),
    ):
        if wrong.any():
            token, slot = wrong.nonzero()[0].tolist()
            raise UsageError(f"{name}, token {token}: expert id {int(ordered[token, slot])} {cause}")
    if (ids < 0).all():
        raise UsageError(f"every one of the {name} is -1, so no token reaches an expert")
    return ids.clone()


def _load(path: Path) -> Any:
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise UsageError(f"a capture's name must end in one of {', '.join(SUFFIXES)}")
    with parsing(suffix):
        if suffix == ".safetensors":
            return load_file(path)
        packed = zipfile.ZipFile(path).infolist() if zipfile.is_zipfile(path) else []
        if (size := max(path.stat().st_size, sum(entry.file_size for entry in packed))) > free_host_memory():
            raise UsageError(f"its {size // MIB:,} MiB do not fit in memory; use .safetensors, or --checkpoint")
        return unpickled(path)


def _flattened(loaded: Any) -> dict[str, Any]:
    """A dict within the file, such as a `state_dict`, counts as its entries, with its name before theirs."""
    if not isinstance(loaded, dict):
        raise UsageError(f"it holds a {type(loaded).__name__}; save a dict with x, expert_ids and weights")
    found, waiting, budget = {}, [("", loaded)], _MOST_NAMES
    while waiting:
        prefix, entries = waiting.pop()
        # A few bytes can describe a dict that holds itself.
        if (budget := budget - len(entries) - len(prefix)) < 0:
            raise UsageError("the file holds too many entries")
        for key, value in entries.items():
            if isinstance(value, dict):
                waiting.append((f"{prefix}{key}.", value))
            elif isinstance(value, Tensor) and (value.layout != torch.strided or value.is_meta or value.is_nested):
                raise UsageError(f"{shown(f'{prefix}{key}')} is a sparse, nested or meta tensor; save a plain one")
            else:
                found[f"{prefix}{key}"] = value
    return found
