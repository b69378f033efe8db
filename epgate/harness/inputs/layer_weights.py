"""One MoE layer's weights among named tensors, in whichever family's names and layout, as a subject takes them."""

import re
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import shown
from epgate.subjects.drop_in.layout import shapes_of
from epgate.subjects.protocols import Geometry

PLAIN_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

_OWN = "w_gate_up", "w_down"
# The first and second weight of all the experts together. The first may have no gate.
_STACKS = (
    _OWN,
    ("w13", "w2"),
    ("w1", "w2"),
    ("experts.w13_weight", "experts.w2_weight"),
    ("input_linear.weight", "output_linear.weight"),
    *(
        (f"{module}{first}", f"{module}down_proj")
        for module in ("experts.", "")
        for first in ("gate_up_proj", "up_proj")
    ),
)
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # of one expert
_SHARED = ("shared_experts", "shared_expert", "shared_mlp")
_OF_THE_ROUTER = {
    "w_router": ("gate.weight", "router.weight", "router.proj.weight", "router.layer.weight"),
    "router_bias": (
        *("gate.e_score_correction_bias", "router.e_score_correction_bias", "e_score_correction_bias"),
        *("gate.expert_bias", "expert_bias", "gate.bias"),
    ),
    "logit_bias": ("router.bias", "gate.bias"),
    "expert_scale": ("router.per_expert_scale",),
    "shared_gate": ("shared_expert_gate.weight",),
}
# What follows a layer's prefix in the name of an expert's weight.
EXPERT_NAME = re.compile(r"(^|(?<=\.))(experts\.(\d+\.|gate_up_proj|up_proj|down_proj|w13_|w2_)|input_linear\.)")


class Named(Protocol):
    """Tensors that may be too large to read together."""

    def names(self) -> Iterable[str]: ...

    def shape(self, name: str) -> Sequence[int]: ...

    def read(self, name: str, at: int | None = None) -> Tensor:
        """The tensor, or its entry `at`."""


class LayerWeights:
    """The tensors whose names start with `prefix`, for tokens that are `hidden` wide."""

    def __init__(self, source: Named, prefix: str, hidden: int | None) -> None:
        self._source, self._prefix, self.hidden = source, prefix, hidden
        self._names = {name.removeprefix(prefix) for name in source.names() if name.startswith(prefix)}
        self._stacks = next((pair for pair in _STACKS if self._names.issuperset(pair)), None)
        numbers = {int(found[1]) for name in self._names if (found := re.match(r"experts\.(\d{1,6})\.", name))}
        self.experts = self._shape(self._stacks[1], 3)[0] if self._stacks else max(numbers, default=-1) + 1
        self.narrowed: set[torch.dtype] = set()  # the types that were rounded to BF16
        if not self.experts and (lone := sorted(self._names & {name for pair in _STACKS for name in pair})):
            raise UsageError(f"it holds {shown(lone[0])} without the experts' other weight; give w_gate_up and w_down")
        if not self.experts and (other := sorted(filter(EXPERT_NAME.match, self._names))):
            raise UsageError(f"epgate does not know the layout of {shown(prefix + other[0])}")

    def expert(self, number: int) -> dict[str, Tensor]:
        """`w_gate_up` [2I,H] or [I,H], `w_down` [H,I], and both biases or none, in BF16."""
        found = self._from_stacks(self._stacks, number) if self._stacks else self._one(f"experts.{number}")
        first, down = found["w_gate_up"].shape, found["w_down"].shape
        if not (len(first) == len(down) == 2 and down[0] == first[1] == self.hidden and first[0] in _rows(down[1])):
            raise UsageError(
                f"expert {number}'s weights are {list(first)} and {list(down)}, but for x of width H = {self.hidden} "
                "they must be [2I,H], gate first, and [H,I]"
            )
        for name, size in (("b_gate_up", first[0]), ("b_down", down[0])):
            if name in found and found[name].shape != (size,):
                raise UsageError(f"expert {number}'s {name} is {list(found[name].shape)}, and must be [{size}]")
        if len(found) == 3:
            raise UsageError(f"expert {number} has one bias; give both b_gate_up and b_down, or neither")
        return found

    def others(self, geometry: Geometry, names: Iterable[str]) -> dict[str, Tensor]:
        """These arguments of a block, which are not the routed experts'."""
        found = {}
        for name in names:
            aliases = name, *_OF_THE_ROUTER.get(name, ())
            if held := next((alias for alias in aliases if alias in self._names), None):
                found[name] = self._read(held, wide=name == "router_bias")
            elif name in ("shared_gate_up", "shared_down") and (module := self._shared()):
                found[name] = self._one(module)[name.replace("shared", "w")]
            else:
                raise UsageError(f"the model's layer has a {name}, and there is no tensor {' or '.join(aliases[:2])}")
            if found[name].shape != (due := shapes_of(geometry)[name]):
                raise UsageError(f"{name} is {list(found[name].shape)}, and the model's is {list(due)}")
        return found

    def _shared(self) -> str | None:
        return next((module for module in _SHARED if any(name.startswith(f"{module}.") for name in self._names)), None)

    def _from_stacks(self, names: tuple[str, str], number: int) -> dict[str, Tensor]:
        if self._shape(names[0], 3)[0] != self.experts:
            raise UsageError(f"{names[0]} and {names[1]} differ in their number of experts")
        first, down = (self._read(name, number) for name in names)
        # gpt-oss and Llama 4 store both transposed. Unless H = I and there is no gate, only one reading fits.
        fits = down.shape[0] == first.shape[1] == self.hidden and first.shape[0] in _rows(down.shape[1])
        if "_proj" in names[0] and not fits and first.shape[0] == down.shape[1] == self.hidden:
            first, down = first.T, down.T
        found = {"w_gate_up": first, "w_down": down}
        for name, own in zip(("b_gate_up", "b_down"), names, strict=True):
            if held := next((held for held in (name, f"{own}_bias") if held in self._names), None):
                if self._shape(held, 2)[0] != self.experts:
                    raise UsageError(f"{held} and {own} differ in their number of experts")
                found[name] = self._read(held, number)
        if names[0].endswith("gate_up_proj") and f"{names[0]}_bias" in self._names:
            # gpt-oss, the one family with biases, interleaves gate and up.
            found |= {name: torch.cat([found[name][0::2], found[name][1::2]]) for name in ("w_gate_up", "b_gate_up")}
        return found

    def _one(self, module: str) -> dict[str, Tensor]:
        """From a module with a linear layer for each projection."""
        parts = next((parts for parts in _PROJECTIONS if f"{module}.{parts[2]}.weight" in self._names), None)
        gated = parts and any(name.startswith(f"{module}.{parts[0]}.") for name in self._names)
        if parts is None or f"{module}.{parts[1]}.weight" not in self._names:
            held = sorted(self._prefix + name for name in self._names if name.startswith(f"{module}."))
            raise UsageError(
                f"the weights of {shown(self._prefix + module)} are missing" + f": {shown(held)}" * bool(held)
            )
        found = {}
        for kind, letter in (("weight", "w"), ("bias", "b")):
            names = [f"{module}.{part}.{kind}" for part in parts[not gated :]]
            if self._names.issuperset(names):
                *first, found[f"{letter}_down"] = map(self._read, names)
                if first[0].shape != first[-1].shape or not first[0].dim():
                    raise UsageError(f"the gate and up of {shown(self._prefix + module)} differ in shape")
                found[f"{letter}_gate_up"] = torch.cat(first)
            elif kind == "weight" or not self._names.isdisjoint(names):
                raise UsageError(f"{shown(self._prefix + min(set(names) - self._names))} is missing")
        return found

    def _shape(self, name: str, axes: int) -> Sequence[int]:
        if len(shape := self._source.shape(self._prefix + name)) != axes or 0 in shape:
            raise UsageError(f"{name} is {list(shape)}, and must have {axes} axes, the experts first")
        return shape

    def _read(self, name: str, at: int | None = None, wide: bool = False) -> Tensor:
        tensor = self._source.read(self._prefix + name, at)
        if tensor.dtype not in PLAIN_FLOATS:
            raise UsageError(f"{name} is {tensor.dtype}; quantised weights must first be turned into BF16")
        if not wide and tensor.dtype != torch.bfloat16:
            self.narrowed.add(tensor.dtype)
        tensor = tensor.float() if wide else tensor.bfloat16()
        if not tensor.isfinite().all():
            raise UsageError(f"{name} holds NaN or infinity" + f" for expert {at}" * (at is not None))
        return tensor


def _rows(intermediate: int) -> tuple[int, int]:
    return intermediate, 2 * intermediate
