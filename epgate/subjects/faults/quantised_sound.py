"""Sound experts on quantised weights, which round at unlike places. Each fault in a format changes one step of one."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from epgate.subjects.faults import sound
from epgate.subjects.faults.blocks import More, PlainBlock
from epgate.subjects.faults.forms_sound import AnyForm, AnyFormOnRanks
from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import FORMATS, GROUPS, Geometry, ceil_div

FP8 = torch.float8_e4m3fn
# By format: the dtype of the codes, how many a word holds, the dtype of the scales, and the activations' group.
_LAYOUTS = {
    "fp8-block": (FP8, 1, torch.float32, 128),
    "fp8-channel": (FP8, 1, torch.float32, 2**31),
    "mxfp8": (FP8, 1, torch.uint8, 32),
    "mxfp4": (torch.uint8, 2, torch.uint8, 0),
    "mxfp4-fp8": (torch.uint8, 2, torch.uint8, 128),
    "int4": (torch.int32, 8, torch.bfloat16, 0),
    "nvfp4": (torch.uint8, 2, FP8, 0),
}
QUICK: dict[str, Any] = {"batch_invariant": False, "max_tokens": 160, "max_experts": 64, "max_width": 1152}


class AnyFormat(AnyForm):
    """Turns codes and quantised activations back into numbers, and multiplies those in FP32."""

    formats: tuple[str, ...] = FORMATS[1:]
    limits: dict[str, Any] = {"batch_invariant": False}
    dtype = torch.float32
    recipe: str | None = "fp32"  # of the activations' scales; or a power of two by "ceil" or "floor"; or none
    in_bf16 = False  # the results of the GEMMs and of the activation
    weighs_first = False  # the routing weight comes before the second quantisation

    def read(self, stacks: dict[str, Tensor]) -> dict[str, Tensor]:
        geometry, halves = self.geometry, 1 + self.geometry.activation.gated
        codes, per_word, scales, self.activation_group = _LAYOUTS[geometry.format]
        sizes = {
            "gate_up": (halves * geometry.intermediate, geometry.hidden),
            "down": (geometry.hidden, geometry.intermediate),
        }
        for name, (height, width) in sizes.items():
            rows, columns = self.block(width)
            types = {
                "w": (codes, (height, width // per_word)),
                "s": (scales, (ceil_div(height, rows), ceil_div(width, columns))),
                "g": (torch.float32, () if name == "down" else (halves,)),
                "b": (torch.bfloat16, (height,)),
            }
            for part, (dtype, shape) in types.items():
                if (key := f"{part}_{name}") in stacks:
                    require(key, stacks[key], dtype, (self.local, *shape), self.device)
        return stacks

    def block(self, width: int) -> tuple[int, int]:
        return (128, 128) if self.geometry.format == "fp8-block" else (1, GROUPS.get(self.geometry.format, width))

    def weighted(self, rows: Tensor, shares: Tensor, experts: Tensor, stacks: dict[str, Tensor]) -> Tensor:
        self.shares = shares if self.weighs_first and not self.geometry.weight_on_input else None
        if self.shares is None:
            outputs = super().weighted(rows, shares, experts, stacks)
        else:
            outputs = self.experts(rows, experts, stacks)
        return outputs.double()  # a GPU sums the slots in any order

    def experts(self, rows: Tensor, experts: Tensor, stacks: dict[str, Tensor]) -> Tensor:
        first = self.linear(rows, experts, stacks, "gate_up", 1.0)
        act = self.activate(*first.chunk(2, dim=1)) if self.geometry.activation.gated else self.square(first)
        shares = 1.0 if self.shares is None else self.shares
        return self.linear(self.narrowed(act * shares), experts, stacks, "down", shares)

    def linear(
        self, rows: Tensor, experts: Tensor, stacks: dict[str, Tensor], name: str, bias_times: Tensor | float
    ) -> Tensor:
        busy, counts = experts.unique_consecutive(return_counts=True)
        out, sizes = rows.new_zeros(len(rows), stacks[f"w_{name}"].shape[1]), counts.tolist()
        if not sizes:
            return out
        parts = zip(*(values.split(sizes) for values in (out, *self.quantise(rows))), strict=True)
        for some in busy.split(max(1, 2**22 // (out.shape[1] * rows.shape[1]))):
            codes = self.unpack(stacks[f"w_{name}"].index_select(0, some))
            scales = self.spread(self.scales(stacks, name, some), codes.shape)
            for own_codes, own_scales, (part, values, factors) in zip(codes, scales, parts, strict=False):
                part[:] = self.multiply(values, factors, own_codes, own_scales)
        bias = stacks.get(f"b_{name}")
        return self.narrowed(out if bias is None else out + bias[experts] * bias_times)

    def narrowed(self, values: Tensor) -> Tensor:
        return values.bfloat16().to(values) if self.in_bf16 else values

    def unpack(self, words: Tensor) -> Tensor:
        """The values of some experts' codes."""
        if self.geometry.format == "int4":
            return self.nibbles(words) - 8.0
        if words.dtype == FP8:
            return words.float()
        nibbles = self.nibbles(words)
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=words.device)
        return torch.cat([sizes, -sizes])[nibbles]

    def nibbles(self, words: Tensor) -> Tensor:
        shifts = torch.arange(0, 8 * words.element_size(), 4, dtype=torch.int32, device=words.device)
        return (words[..., None] >> shifts & 15).flatten(-2)

    def scales(self, stacks: dict[str, Tensor], name: str, some: Tensor) -> Tensor:
        """FP32: some experts' grids of scales."""
        stored = stacks[f"s_{name}"].index_select(0, some)
        scales = self.exponents(stored) if stored.dtype == torch.uint8 else stored.float()
        if (global_scales := stacks.get(f"g_{name}")) is None:
            return scales
        parts = self.global_scales(global_scales[some].reshape(len(some), -1))
        return scales * parts.repeat_interleave(scales.shape[1] // parts.shape[1], dim=1)[:, :, None]

    def exponents(self, stored: Tensor) -> Tensor:
        return (stored.int() << 23).view(torch.float32)

    def global_scales(self, parts: Tensor) -> Tensor:
        return parts

    def spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        """One scale for each code."""
        rows, columns = self.block(shape[2])
        by_row = scales.repeat_interleave(min(rows, shape[1]), dim=1)[:, : shape[1]]
        return by_row.repeat_interleave(min(columns, shape[2]), dim=2)[:, :, : shape[2]]

    def quantise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The values of the rows' codes, and one scale for each."""
        if not (self.activation_group and self.recipe):
            return rows, torch.ones_like(rows)
        width, group = rows.shape[1], min(self.activation_group, rows.shape[1])
        groups = pad(rows, (0, -width % group)).unflatten(1, (-1, group))
        scales = self.activation_scales(groups.abs().amax(dim=2, keepdim=True))
        codes = self.cast(groups / scales)
        return codes.flatten(1)[:, :width], scales.expand_as(codes).flatten(1)[:, :width]

    def activation_scales(self, amax: Tensor) -> Tensor:
        amax = amax.clamp(min=1e-4)
        if self.recipe == "fp32":
            return amax / 448
        mantissa, exponent = torch.frexp(amax)
        return 2.0 ** (exponent - 9 + ((mantissa > 448 / 512) & (self.recipe == "ceil"))) + 0 * amax

    def cast(self, values: Tensor) -> Tensor:
        return values.clamp(-448, 448).to(FP8).float()

    def multiply(self, rows: Tensor, row_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return (rows * row_scales) @ (codes * scales).T


class WeightsInBF16(AnyFormat):
    """As a kernel for BF16 tensor cores, which unpacks each weight into BF16."""

    in_bf16 = True

    def multiply(self, rows: Tensor, row_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        return self.narrowed(rows * row_scales) @ self.narrowed(codes * self.narrowed(scales)).T


class OnHopper(AnyFormat):
    """Multiplies FP8 codes as Hopper's tensor cores do, and moves the sum to FP32 after `chain` products."""

    formats: tuple[str, ...] = ("fp8-channel",)
    in_bf16 = True
    chain = 128

    def multiply(self, rows: Tensor, row_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        total = rows.new_zeros(len(rows), len(codes))
        for start in range(0, rows.shape[1], self.chain):
            chain = slice(start, start + self.chain)
            total += hopper_sum(rows[:, chain], codes[:, chain]) * row_scales[:, start, None] * scales[:, start]
        return total


def hopper_sum(rows: Tensor, codes: Tensor) -> Tensor:
    """`rows @ codes.T` for E4M3 values. Each instruction aligns 32 products and the accumulator to the largest of
    their exponents, cuts each to 13 bits after the point, adds them, and cuts the sum alike."""
    total = rows.new_zeros(len(rows), len(codes))
    powers = [_power_of(values).clamp(min=2.0**-6) * (values != 0) for values in (rows, codes)]
    for start in range(0, rows.shape[1], 32):
        at = slice(start, start + 32)
        top = torch.maximum((powers[0][:, None, at] * powers[1][:, at]).amax(dim=2), _power_of(total))
        step = top.clamp(min=2.0**-20) * 2.0**-13
        steps = (rows[:, None, at] * codes[:, at]).div_(step[:, :, None]).trunc_().sum(dim=2) + (total / step).trunc()
        total = ((steps * step).view(torch.int32) & -(1 << 10)).view(torch.float32)
    return total


def _power_of(values: Tensor) -> Tensor:
    return (values.contiguous().view(torch.int32) & 0x7F800000).view(torch.float32)


class Quick(AnyFormat):
    """Plain SwiGLU, at few enough sizes for `selftest`."""

    activations: tuple[str, ...] = ("swiglu",)
    features: tuple[str, ...] = ()
    limits = QUICK


class QuantisedLayer(AnyFormOnRanks, Quick):
    """A whole layer, which sends its rows in FP32 and quantises them where they arrive."""

    features: tuple[str, ...] = ()


class QuantisedBlock(PlainBlock):
    """Its routed experts are quantised, and its shared one is not."""

    activations: tuple[str, ...] = ("swiglu",)
    formats: tuple[str, ...] = FORMATS[1:]
    features: tuple[str, ...] = ()
    limits = QUICK
    experts_class: type[AnyFormat] = WeightsInBF16

    def follows(self, geometry: Geometry) -> bool:
        return geometry.router.group_score == "top2"

    def routed(self, x: Tensor, ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, more: More) -> Tensor:
        own = {name: tensor for name, tensor in more.items() if name[:2] in ("s_", "g_", "b_")}
        return self.experts_class(self.geometry, x.device).forward(x, ids, weights, w_gate_up, w_down, **own)


@sound
class BlockFP8(Quick):
    """DeepSeek-V3's experts, with FP32 scales, and BF16 after each GEMM and the activation."""

    formats = ("fp8-block",)
    in_bf16 = True


@sound
class ChannelFP8OnHopper(Quick, OnHopper):
    """Sums 128 products at a time in 13 bits, as it declares."""

    formats = ("fp8-channel",)


@sound
class MXFP8ByTheOCPRule(Quick):
    """Takes scales that may saturate, keeps FP32 throughout, and weighs before it quantises."""

    formats = ("mxfp8",)
    recipe, weighs_first = "floor", True


@sound
class OpenAIMXFP4(Quick, WeightsInBF16):
    """gpt-oss's experts with their biases."""

    formats, activations, features = ("mxfp4",), ("swiglu-oai",), ("bias",)


@sound
class ClampedMXFP4WithFP8(Quick):
    """DeepSeek-V4's experts, with scales raised to powers of two, and the routing weight before the quantisation."""

    formats, activations = ("mxfp4-fp8",), ("swiglu-clamp",)
    recipe, weighs_first = "ceil", True


@sound
class INT4InBF16(Quick, WeightsInBF16):
    """Rounds each code times its scale to BF16, on a shard too."""

    formats, features = ("int4",), ("expert-map",)


@sound
class NVFP4InFP32(Quick):
    """Multiplies both scales into each code in FP32."""

    formats = ("nvfp4",)
