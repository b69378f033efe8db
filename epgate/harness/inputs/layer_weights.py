"""One MoE layer's weights among named tensors, in whichever family's names and layout, as a subject takes them."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import shown
from epgate.harness.inputs.stored_weights import PLAIN_FLOATS, Weight, in_halves, quantised
from epgate.subjects.protocols import Geometry, block_shapes

_OWN = "w_gate_up", "w_down"
# The first and second weight of all the experts together. The first may have no gate.
_STACKS = (
    _OWN,
    ("w13", "w2"),
    ("w1", "w2"),
    ("experts.w13_weight", "experts.w2_weight"),
    ("experts.gate_up_proj_blocks", "experts.down_proj_blocks"),
    ("input_linear.weight", "output_linear.weight"),
    *(
        (f"{module}{first}", f"{module}down_proj")
        for module in ("experts.", "")
        for first in ("gate_up_proj", "up_proj")
    ),
)
_PROJECTIONS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))  # of one expert
_IRREGULAR = ("zero_point", "g_idx")  # asymmetric or reordered integers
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


@dataclass(frozen=True)
class OneExpert:
    gate_up: Weight  # [2I,H], gate first, or [I,H]
    down: Weight
    biases: dict[str, Tensor]  # both, or none

    @property
    def format(self) -> str:
        return self.down.format if self.down.format == self.gate_up.format else "bf16"

    @property
    def gated(self) -> bool:
        return self.gate_up.shape[0] > self.down.shape[1]

    @property
    def form(self) -> tuple[object, ...]:
        return self.gate_up.shape, self.down.shape, self.format, bool(self.biases)

    def tensors(self, as_stored: bool) -> dict[str, Tensor]:
        """Under a subject's names: in its own format, or in BF16."""
        found = dict(self.biases)
        for name, weight, parts in (("gate_up", self.gate_up, (1 + self.gated,)), ("down", self.down, ())):
            if not as_stored or weight.scales is None:
                found[f"w_{name}"] = weight.values()
                continue
            found |= {f"w_{name}": weight.codes, f"s_{name}": weight.scales}
            if (factors := weight.global_scales) is not None:
                if factors.numel() > math.prod(parts):
                    raise UsageError(f"w_{name} has {factors.numel()} global scales")
                found[f"g_{name}"] = factors.flatten().expand(math.prod(parts)).reshape(parts)
        return found


class LayerWeights:
    """The tensors whose names start with `prefix`, for tokens that are `hidden` wide."""

    def __init__(self, source: Named, prefix: str, hidden: int | None) -> None:
        self._source, self._prefix, self.hidden = source, prefix, hidden
        self._names = {name.removeprefix(prefix) for name in source.names() if name.startswith(prefix)}
        self._stacks = next((pair for pair in _STACKS if self._names.issuperset(pair)), None)
        numbers = {int(found[1]) for name in self._names if (found := re.match(r"experts\.(\d{1,6})\.", name))}
        self.experts = self._count(self._stacks[1]) if self._stacks else max(numbers, default=-1) + 1
        self.narrowed: set[torch.dtype] = set()  # the types that were rounded to BF16
        if not self.experts and (lone := sorted(self._names & {name for pair in _STACKS for name in pair})):
            raise UsageError(f"it holds {shown(lone[0])} without the experts' other weight; give w_gate_up and w_down")
        if not self.experts and (other := sorted(filter(EXPERT_NAME.match, self._names))):
            raise UsageError(f"epgate does not know the layout of {shown(prefix + other[0])}")

    def expert(self, number: int) -> OneExpert:
        found = self._from_stacks(self._stacks, number) if self._stacks else self._one(f"experts.{number}")
        first, down = found.gate_up.shape, found.down.shape
        if not self._fits(first, down):
            raise UsageError(
                f"expert {number}'s weights are {list(first)} and {list(down)}, but for x of width H = {self.hidden} "
                "they must be [2I,H], gate first, and [H,I]"
            )
        for name, size in (("b_gate_up", first[0]), ("b_down", down[0])) if found.biases else ():
            if name not in found.biases or found.biases[name].shape != (size,):
                raise UsageError(f"expert {number} has a bias, so it needs a {name} of shape [{size}]")
        return found

    def others(self, geometry: Geometry, names: Iterable[str]) -> dict[str, Tensor]:
        """These arguments of a block, which are not the routed experts'."""
        found = {}
        for name in names:
            aliases = name, *_OF_THE_ROUTER.get(name, ())
            if held := next((alias for alias in aliases if alias in self._names), None):
                found[name] = self._read(held, wide=name == "router_bias")
            elif name in ("shared_gate_up", "shared_down") and (module := self._shared()):
                found[name] = self._one(module).tensors(as_stored=False)[name.replace("shared", "w")]
            else:
                raise UsageError(f"the model's layer has a {name}, and there is no tensor {' or '.join(aliases[:2])}")
            if found[name].shape != (due := block_shapes(geometry)[name]):
                raise UsageError(f"{name} is {list(found[name].shape)}, and the model's is {list(due)}")
        return found

    def _shared(self) -> str | None:
        return next((module for module in _SHARED if any(name.startswith(f"{module}.") for name in self._names)), None)

    def _fits(self, first: tuple[int, int], down: tuple[int, int]) -> bool:
        return down[0] == first[1] == self.hidden and first[0] in (down[1], 2 * down[1])

    def _from_stacks(self, names: tuple[str, str], number: int) -> OneExpert:
        first, down = (self._weight(name, number) for name in names)
        # gpt-oss and Llama 4 store both transposed. Unless H = I and there is no gate, only one reading fits.
        may_turn = names[0].endswith("_proj") and first.format == down.format == "bf16"
        if may_turn and not self._fits(first.shape, down.shape) and self._fits(first.shape[::-1], down.shape[::-1]):
            first, down = Weight("bf16", first.codes.T), Weight("bf16", down.codes.T)
        biases, theirs = {}, [f"{name.removesuffix('_blocks')}_bias" for name in names]
        for aliases in zip(("b_gate_up", "b_down"), theirs, strict=True):
            if held := self._first_of(*aliases):
                biases[aliases[0]] = self._read(held, number)
        if theirs[0].endswith("gate_up_proj_bias") and theirs[0] in self._names:
            # gpt-oss, the one family with biases, interleaves gate and up.
            first, biases["b_gate_up"] = first.in_halves(), in_halves(biases["b_gate_up"].flatten())
        return OneExpert(first, down, biases)

    def _one(self, module: str) -> OneExpert:
        """From a module with a linear layer for each projection."""
        held = sorted(name.removeprefix(f"{module}.") for name in self._names if name.startswith(f"{module}."))
        layers = {name.partition(".")[0] for name in held}
        known = next((parts for parts in _PROJECTIONS if layers.issuperset(parts[1:])), ())
        parts = [f"{module}.{part}" for part in known if part in layers]
        names = [self._first_of(f"{part}.weight", f"{part}.weight_packed") for part in parts]
        if not (names and all(names)) or any(name.endswith(_IRREGULAR) for name in held):
            raise UsageError(
                f"{shown(self._prefix + module)} has no weights in a form that epgate knows: {shown(held)}"
            )
        *first, down = (self._weight(name) for name in filter(None, names))
        if first[0].shape != first[-1].shape:
            raise UsageError(f"the gate and up of {shown(self._prefix + module)} differ in shape")
        biases = [self._read(f"{part}.bias").flatten() for part in parts if f"{part}.bias" in self._names]
        named = {"b_gate_up": torch.cat(biases[:-1] or biases), "b_down": biases[-1]} if biases else {}
        if len(biases) not in (0, len(parts)):
            raise UsageError(f"only some projections of {shown(self._prefix + module)} have a bias")
        return OneExpert(first[0].above(first[1]) if len(first) > 1 else first[0], down, named)

    def _first_of(self, *names: str) -> str | None:
        return next((name for name in names if name in self._names), None)

    def _weight(self, name: str, at: int | None = None) -> Weight:
        stem, own = re.sub("_(packed|blocks)$", "", name), name.removeprefix("w_")
        ends = ("_scale_inv", "_scale", "_scales")
        scales = self._first_of(
            f"s_{own}", *(stem + end for end in ends), re.sub(r"(\.weight)?$", ".scale", stem, count=1)
        )
        if (codes := self._raw(name, at)).dtype in PLAIN_FLOATS and not scales:
            if codes.dim() != 2:
                raise UsageError(f"one expert's {name} is {list(codes.shape)}, and must have two axes")
            return Weight("bf16", self._read(name, at))
        if not scales:
            raise UsageError(f"{name} is {codes.dtype}, and its scales are missing")
        factor = None
        if held := self._first_of(f"g_{own}", f"{stem}_scale_2", f"{stem}_global_scale"):
            # compressed-tensors' divides, and ModelOpt's multiplies.
            factor = self._raw(held, at).float() ** (-1 if held.endswith("_global_scale") else 1)
        return quantised(name, codes, self._raw(scales, at), factor)

    def _count(self, name: str) -> int:
        if not (shape := self._source.shape(self._prefix + name)) or 0 in shape:
            raise UsageError(f"{name} is {list(shape)}, and its first axis must be the experts")
        return shape[0]

    def _raw(self, name: str, at: int | None) -> Tensor:
        if at is not None and self._stacks and self._count(name) != self.experts:
            raise UsageError(f"{name} and {self._stacks[1]} differ in their number of experts")
        return self._source.read(self._prefix + name, at)

    def _read(self, name: str, at: int | None = None, wide: bool = False) -> Tensor:
        if (tensor := self._raw(name, at)).dtype not in PLAIN_FLOATS:
            raise UsageError(f"{name} is {tensor.dtype}, and must be BF16, FP16 or FP32")
        if not wide and tensor.dtype != torch.bfloat16:
            self.narrowed.add(tensor.dtype)
        tensor = tensor.float() if wide else tensor.bfloat16()
        if not tensor.isfinite().all():
            raise UsageError(f"{name} holds NaN or infinity" + f" for expert {at}" * (at is not None))
        return tensor
