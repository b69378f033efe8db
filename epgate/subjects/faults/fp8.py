"""FP8 dispatch over all-to-all: sound wires, and the usual ways to get a scale wrong."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.deepep.fp8 import GROUP, quantise
from epgate.subjects.faults import fault, sound
from epgate.subjects.protocols import Geometry, round_up
from epgate.subjects.transports.routes import Handle, RouteMover, check_dispatch


@sound
class FloatScales:
    """Sends E4M3 data, with one FP32 scale for 128 channels."""

    kind = "transport"
    reduction = "canonical_v1"
    wire = "fp8"
    limits: dict[str, Any] = {"backward": False, "width_multiple": GROUP}

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        if geometry.hidden % self.limits["width_multiple"]:
            raise ValueError(f"hidden is {geometry.hidden}, required a multiple of {self.limits['width_multiple']}")
        self.mover = RouteMover(group, geometry, device)

    def dispatch(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor, Handle]:
        check_dispatch(self.mover.geometry, self.mover.peers.device, x, expert_ids, weights)
        sent = self.mover.dispatch(x, expert_ids, weights, extras=self.cast(x))
        return (sent.extras[0], self.received(sent.extras[1])), sent.row_experts, sent.handle

    def combine(self, rows: Tensor, handle: Handle) -> Tensor:
        return self.mover.combine(rows, handle)

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return quantise(x, self.wire)

    def received(self, scales: Tensor) -> Tensor:
        return scales


@sound
class PowerScales(FloatScales):
    """Sends E4M3 data, with FP32 scales that are powers of two."""

    wire = "fp8_pow2"


@sound
class PackedScales(FloatScales):
    """Sends E4M3 data, with the scales' exponents packed four to a word."""

    wire = "fp8_ue8m0"

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        data, scales = quantise(x, "fp8_pow2")
        codes = torch.nn.functional.pad(scales.view(torch.int32) >> 23, (0, -scales.shape[1] % 4)).to(torch.uint8)
        return data, self.packed(codes.unflatten(1, (-1, 4)))

    def packed(self, codes: Tensor) -> Tensor:
        """uint8 [T,n,4] -> int32 [T,n]."""
        return (codes.int() << torch.arange(0, 32, 8, device=codes.device)).sum(dim=2).int()


def _groups(x: Tensor) -> Tensor:
    return x.float().reshape(len(x), x.shape[1] // GROUP, GROUP)


def _data(scaled: Tensor) -> Tensor:
    return scaled.clamp(-448, 448).flatten(1).to(torch.float8_e4m3fn)


def _power_cast(x: Tensor, floor: float = 1e-4, nudge: float = 0.0) -> tuple[Tensor, Tensor]:
    scales = torch.exp2(torch.ceil(torch.log2(_groups(x).abs().amax(dim=2).clamp(min=floor).double() / 448) + nudge))
    return _data(_groups(x) / scales.float()[:, :, None]), scales.float()


@fault("scales")
class OneScaleForAllRanks(FloatScales):
    """Rows from every rank are decoded with the first row's scales."""

    def received(self, scales: Tensor) -> Tensor:
        return scales[:1].expand_as(scales).clone() if len(scales) else scales


@fault("scales")
class FloatScalesTruncated(PowerScales):
    """Data is cast with float scales, of which the consumer keeps only the exponent."""

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        data, scales = quantise(x, "fp8")
        return data, (scales.view(torch.int32) >> 23 << 23).view(torch.float32)


@fault("scales")
class FloorDependsOnLayout(PowerScales):
    """Strided input takes a fallback quantiser with another floor."""

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return super().cast(x) if x.is_contiguous() else _power_cast(x, floor=1e-10)


@fault("scales")
class ExactPowerRaised(PowerScales):
    """A scale that is already a power of two is doubled, but only where the group is huge."""

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _power_cast(x, nudge=1e-6) if (x.abs() > 1e15).any() else super().cast(x)


@fault("scales")
class ReciprocalFactor(FloatScales):
    """Data is multiplied by 1 / scale, which is rounded once more than 448 / amax."""

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        scales = super().cast(x)[1]
        return _data(_groups(x) * scales.reciprocal()[:, :, None]), scales


@fault("scales")
class NaNSaturated(FloatScales):
    """NaN and infinity become finite numbers, which hides them from every later check."""

    def cast(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return super().cast(x.nan_to_num())


@fault("scales")
class ScalesReadWithPaddedRows(FloatScales):
    """Column-major scales are written for the live rows, and read as if the rows were padded to 16."""

    def received(self, scales: Tensor) -> Tensor:
        rows, groups = scales.shape
        padded = round_up(rows, 16)
        memory = torch.nn.functional.pad(scales.T.flatten(), (0, (padded - rows) * groups))
        return memory.view(groups, padded).T[:rows]


@fault("scales")
class WordsPackedBackwards(PackedScales):
    """The first group's exponent goes into a word's highest byte."""

    def packed(self, codes: Tensor) -> Tensor:
        return super().packed(codes.flip(2))
