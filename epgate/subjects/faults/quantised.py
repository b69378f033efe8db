"""Faults in reading codes and scales, in quantising activations, and in FP8 sums."""

import torch
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.quantised_sound import FP8, OnHopper, QuantisedBlock, QuantisedLayer, Quick


class _Block(Quick):
    formats = ("fp8-block",)


class _Channel(Quick):
    formats = ("fp8-channel",)


class _MXFP8(Quick):
    formats, recipe = ("mxfp8",), "ceil"


class _MXFP4(Quick):
    formats = ("mxfp4",)


class _MXFP4WithFP8(Quick):
    formats = ("mxfp4-fp8",)


class _INT4(Quick):
    formats = ("int4",)


class _NVFP4(Quick):
    formats = ("nvfp4",)


class TunedTiles(_Block):
    """Picks the depth of its tiles by the number of tokens, and loads one scale for each tile."""

    depths: dict[int, int] = {}  # by tokens; otherwise 128

    def forward(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, **more: Tensor
    ) -> Tensor:
        self.depth = self.depths.get(len(x), 128)
        return super().forward(x, expert_ids, weights, w_gate_up, w_down, **more)

    def multiply(self, rows: Tensor, row_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        starts = torch.arange(rows.shape[1], device=rows.device) // self.depth * self.depth
        return super().multiply(rows, row_scales[:, starts], codes, scales[:, starts])


@fault("forward")
class TileSpansTwoBlocks(TunedTiles):
    """Its tuned tile for 2 tokens spans two scale blocks, and loads one scale."""

    depths = {2: 256}


@fault("codes")
class SquareGridTransposed(_Block):
    """Reads a square grid of scales by columns."""

    def spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        return super().spread(scales.mT if scales.shape[1] == scales.shape[2] else scales, shape)


@fault("codes")
class RaggedBlockSharesAScale(_Block):
    """Counts blocks by rounding down, so a ragged last one takes its neighbour's scale."""

    def spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        at = torch.arange(scales.shape[2], device=scales.device).clamp(max=max(shape[2] // 128 - 1, 0))
        return super().spread(scales[:, :, at], shape)


@fault("codes")
class ScalesTakenForPowersOfTwo(_Block):
    """Keeps only the exponent of each weight scale, as a kernel for UE8M0 does."""

    def spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        return super().spread(2.0 ** (torch.frexp(scales).exponent - 1), shape)


@fault("codes")
class ZeroGroupDividesByZero(_Block):
    """Has no floor under an activation scale, so a group of zeros becomes NaN."""

    def activation_scales(self, amax: Tensor) -> Tensor:
        return amax / 448


@fault("codes")
class DownInputInE5M2(_Block):
    """Casts the activation to E5M2 for the down GEMM, and only x to E4M3."""

    def linear(
        self, rows: Tensor, experts: Tensor, stacks: dict[str, Tensor], name: str, bias_times: Tensor | float
    ) -> Tensor:
        self.element = torch.float8_e5m2 if name == "down" else FP8
        return super().linear(rows, experts, stacks, name, bias_times)

    def cast(self, values: Tensor) -> Tensor:
        return values.clamp(-448, 448).to(self.element).float()


@fault("promotion")
class NeverPromoted(Quick, OnHopper):
    """Chains one 13-bit accumulator through the whole sum."""

    formats = ("fp8-channel",)
    chain = 2**31


@fault("promotion")
class PromotedHalfAsOften(NeverPromoted):
    """Moves its sums to FP32 every 256 products, and declares 128."""

    chain = 256


@fault("forward")
class UpTakesTheGatesScales(_Channel):
    """Finds an up channel's scale without the offset of I rows."""

    def scales(self, stacks: dict[str, Tensor], name: str, some: Tensor) -> Tensor:
        scales = super().scales(stacks, name, some)
        return scales if name == "down" else scales.chunk(2, dim=1)[0].repeat(1, 2, 1)


@fault("codes")
class StaticActivationScale(_Channel):
    """Quantises activations with one calibrated scale, so that outliers saturate."""

    def activation_scales(self, amax: Tensor) -> Tensor:
        return torch.full_like(amax, 2.0**-3)


@fault("codes")
class SubnormalCodesFlushed(_MXFP8):
    """Reads E4M3's subnormal codes as zero."""

    def unpack(self, words: Tensor) -> Tensor:
        codes = super().unpack(words)
        return codes.masked_fill(codes.abs() < 2.0**-6, 0.0)


@fault("codes")
class OverflowIsNotClamped(_MXFP8):
    """Takes scales by the OCP rule and casts without a clamp, so that what passes 464 becomes NaN."""

    recipe = "floor"

    def cast(self, values: Tensor) -> Tensor:
        return super().cast(values).masked_fill(values.abs() > 464, torch.nan)


@fault("forward")
class LastScaleOfARowRepeated(_MXFP8):
    """Its prefetch of scales stops one short, so a row's last group takes the one before."""

    def spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        at = torch.arange(scales.shape[2], device=scales.device).clamp(max=max(scales.shape[2] - 2, 0))
        return super().spread(scales[:, :, at], shape)


@fault("forward")
class HighNibbleFirst(_MXFP4):
    """Takes the high nibble for the even element."""

    def nibbles(self, words: Tensor) -> Tensor:
        return super().nibbles(words >> 4 | words << 4)


@fault("codes")
class HalfReadAsThreeQuarters(_MXFP4):
    """Gives E2M1's one subnormal code a leading 1."""

    def unpack(self, words: Tensor) -> Tensor:
        codes = super().unpack(words)
        return codes.where(codes.abs() != 0.5, 1.5 * codes)


@fault("activation")
class ActivationsQuantisedUnasked(_MXFP4):
    """Quantises activations to E4M3 in a format that keeps them in BF16."""

    def quantise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        self.activation_group = 32
        return super().quantise(rows)


@fault("forward")
class OneScaleForFourGroups(_MXFP4WithFP8):
    """Loads weight scales as it does the activations', one for 128 elements."""

    def spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        return super().spread(scales[:, :, torch.arange(scales.shape[2], device=scales.device) // 4 * 4], shape)


@fault("forward")
class ActivationScalesOfTheNextRow(_MXFP4WithFP8):
    """In the last group of 128, multiplies each row by the scale of the row after it."""

    def quantise(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        codes, scales = super().quantise(rows)
        return codes, torch.cat([scales[:, :-128], scales[:, -128:].roll(-1, 0)], dim=1)


@fault("codes")
class NegativeZeroReadAsAHalf(_MXFP4WithFP8):
    """Its table from E2M1 to E4M3 has a wrong entry for the code of -0."""

    def nibbles(self, words: Tensor) -> Tensor:
        nibbles = super().nibbles(words)
        return nibbles + (nibbles == 8)


@fault("forward")
class TwosComplement(_INT4):
    """Reads a nibble as two's complement, and not as the value plus 8."""

    def nibbles(self, words: Tensor) -> Tensor:
        return super().nibbles(words) ^ 8


@fault("codes")
class MinusEightClamped(_INT4):
    """Takes the range for symmetric, and reads -8 as -7."""

    def unpack(self, words: Tensor) -> Tensor:
        return super().unpack(words).clamp(min=-7)


@fault("payload")
class ScalesHeldInFP16(_INT4):
    """Converts its BF16 scales to FP16, where small ones underflow."""

    def spread(self, scales: Tensor, shape: torch.Size) -> Tensor:
        return super().spread(scales.half().float(), shape)


@fault("promotion")
class SplitSumsInBF16(_INT4):
    """Splits each sum into parts of 1024, and keeps those in BF16."""

    def multiply(self, rows: Tensor, row_scales: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        parts = zip((rows * row_scales).split(1024, dim=1), (codes * scales).split(1024, dim=1), strict=True)
        return torch.stack([(left @ right.T).bfloat16() for left, right in parts]).float().sum(dim=0)


@fault("forward")
class GatesGlobalScaleForUp(_NVFP4):
    """Keeps one global scale for gate and up: the gate's."""

    def global_scales(self, parts: Tensor) -> Tensor:
        return parts[:, :1]


@fault("forward")
class FirstExpertsGlobalScale(_NVFP4):
    """Takes the global scales for those of the whole layer, and reads the first expert's."""

    def scales(self, stacks: dict[str, Tensor], name: str, some: Tensor) -> Tensor:
        key = f"g_{name}"
        return super().scales({**stacks, key: stacks[key][:1].expand_as(stacks[key])}, name, some)


@fault("codes")
class BlockScalesLoseABit(_NVFP4):
    """Repacks its E4M3 scales into a type with two bits of fraction."""

    def scales(self, stacks: dict[str, Tensor], name: str, some: Tensor) -> Tensor:
        key = f"s_{name}"
        return super().scales({**stacks, key: (stacks[key].view(torch.uint8) & 0xFE).view(FP8)}, name, some)


@fault("codes")
class SubnormalScalesFlushed(_NVFP4):
    """Reads a subnormal E4M3 block scale as zero."""

    def scales(self, stacks: dict[str, Tensor], name: str, some: Tensor) -> Tensor:
        key = f"s_{name}"
        stored = stacks[key].view(torch.uint8)
        return super().scales({**stacks, key: stored.masked_fill(stored < 8, 0).view(FP8)}, name, some)


@fault("codes")
class LayerFlushesSubnormals(QuantisedLayer, SubnormalCodesFlushed):
    """A layer whose experts read E4M3's subnormal codes as zero."""

    formats = ("mxfp8",)


@fault("promotion")
class LayerNeverPromoted(QuantisedLayer, NeverPromoted):
    """A layer whose experts never move their sums to FP32."""

    formats = ("fp8-channel",)


@fault("codes")
class BlockMisreadsScales(QuantisedBlock):
    """A block whose experts load one weight scale for four groups."""

    formats, experts_class = ("mxfp4-fp8",), OneScaleForFourGroups


@fault("promotion")
class BlockNeverPromoted(QuantisedBlock):
    """A block whose experts never move their sums to FP32."""

    formats, experts_class = ("fp8-channel",), NeverPromoted
