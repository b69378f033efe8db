"""Are FP8 data and scale bytes exact for zero, tiny and boundary groups, in any layout and at any magnitude?"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.chunks import CPU
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs import rows
from epgate.gates.inputs.scripted import ScriptedBatch, whole_batch
from epgate.oracles.fp8 import FLOOR, GROUP, LARGEST
from epgate.subjects.protocols import ceil_div

WIDE = 1536  # three packed words of scales, so that both their order and the order inside one show
TOKENS = 24
STAMP_BITS = 24


def _with_neighbours(values: list[float]) -> Tensor:
    bits = torch.tensor(values).bfloat16().view(torch.int16)
    return (bits[:, None] + torch.tensor([-1, 0, 1], dtype=torch.int16)).flatten().view(torch.bfloat16).double()


def _peaked(peaks: Tensor, noise: Tensor, number: Tensor) -> Tensor:
    """Groups whose largest magnitudes are `peaks` in turn, each in another channel and of either sign."""
    peak = peaks[number % len(peaks), None]
    groups = noise / noise.abs().amax(dim=2, keepdim=True).clamp(min=1e-30) * peak * 0.9
    return groups.scatter(2, (37 * number[:, :, None]) % GROUP, peak * (1 - 2 * (number[:, :, None] // 3 % 2)))


def _tiny(noise: Tensor, number: Tensor, rank: Tensor) -> Tensor:
    small = torch.tensor([0.0, 2.0**-133, 2.0**-126, 1e-20, 1e-10, 2.0**-24, 1e-6, 1.0], dtype=torch.float64)
    return _peaked(torch.cat([small, _with_neighbours([FLOOR])]), noise, number)


def _boundary(noise: Tensor, number: Tensor, rank: Tensor) -> Tensor:
    """A scale that is just below, exactly and just above a power of two; and the largest BF16."""
    peaks = _with_neighbours([LARGEST * 2.0**power for power in (-22, -9, -1, 0, 1, 60, 119)] + [1.0])
    return _peaked(torch.cat([peaks, torch.tensor([torch.finfo(torch.bfloat16).max])]), noise, number)


def _ties(noise: Tensor, number: Tensor, rank: Tensor) -> Tensor:
    """With a power-of-two scale: every midpoint of two E4M3 numbers, and the BF16 on each side of it."""
    steps = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    middles = _with_neighbours(((steps[1:] + steps[:-1]) / 2).tolist())
    groups = middles[(number[:, :, None] * (GROUP - 1) + torch.arange(GROUP)) % len(middles)] * noise.sign()
    groups[:, :, -1] = LARGEST
    return groups * torch.exp2((number % 7 - 3).double())[:, :, None]


def _mantissas(noise: Tensor, number: Tensor, rank: Tensor) -> Tensor:
    """Each largest magnitude against each value below it: a quotient that is one FP32 step off moves some tie."""
    peaks = (128 + number % 128).double()[:, :, None]
    return torch.minimum(128.0 + torch.arange(GROUP), peaks) * torch.exp2((number // 128 % 2).double())[:, :, None]


def _ranks(noise: Tensor, number: Tensor, rank: Tensor) -> Tensor:
    """Neighbouring ranks differ by a factor of at least 2^20, and each group has its own scale."""
    power = 20 * (rank % 5)[:, None] + rank[:, None] // 5 % 8 + number % 11
    return noise * torch.exp2(power.double())[:, :, None]


def _non_finite(noise: Tensor, number: Tensor, rank: Tensor) -> Tensor:
    """One NaN or infinity must show in its own group, and leave the others alone."""
    odd = torch.tensor([float("nan"), 1.0, float("inf"), -1.0, float("-inf")], dtype=torch.float64)
    return noise.scatter(2, (37 * number[:, :, None]) % GROUP, odd[number % len(odd), None])


# (noise [n,G,128], each group's number in the world [n,G], each token's rank [n]) -> FP64 [n,G,128]
FAMILIES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "zero and tiny groups": _tiny,
    "scales at a power of two": _boundary,
    "rounding ties": _ties,
    "every mantissa": _mantissas,
    "NaN and infinity": _non_finite,
    "ranks of very different magnitude": _ranks,
}


def cases(builder: CaseBuilder) -> Iterator[Case]:
    hidden = max(builder.geometry.hidden, builder.width(WIDE))
    if builder.declared.limits.excludes(replace(builder.geometry, hidden=hidden), builder.world, builder.device):
        hidden = builder.geometry.hidden
    tokens = builder.tokens(TOKENS)
    sizes = {"hidden": hidden, "max_tokens": tokens}
    families = list(FAMILIES)
    for family in families if builder.routing == "balanced" else families[-1:]:
        yield builder.case(family, sizes=sizes, family=family)
    if builder.routing == "balanced":
        # The layout often decides which quantiser runs.
        for family in families[:2]:
            yield builder.case(f"{family}, strided", sizes=sizes, family=family, strided=True)


def _stamped(values: Tensor) -> Tensor:
    """No two tokens may look alike on the wire. Only signs are sure to outlast FP8, and only in a finite group."""
    values[:, :GROUP] = values[:, :GROUP].nan_to_num(1.0, 2.0, -2.0)
    width = min(STAMP_BITS, values.shape[1])
    signs = 1 - 2 * (torch.arange(len(values))[:, None] >> torch.arange(width) & 1)
    values[:, :width] = values[:, :width].copysign(signs.to(values.dtype))
    return values


def batch(spec: InputSpec) -> ScriptedBatch:
    """The groups are crafted in floating point, so they are made on the CPU, for the few tokens that there are."""
    whole, hidden = whole_batch(spec), spec.geometry.hidden
    groups, tokens = ceil_div(hidden, GROUP), np.arange(len(whole.weights))
    noise = rows.rows_at(rows.noise(spec.seed, groups * GROUP), tokens, CPU).double().view(-1, groups, GROUP)
    number = torch.arange(len(tokens) * groups).view(-1, groups)
    rank = torch.from_numpy(np.repeat(np.arange(spec.world), whole.routes.counts))
    values = FAMILIES[spec.case.params["family"]](noise, number, rank)
    return replace(whole, x=rows.table(_stamped(values.flatten(1)[:, :hidden].bfloat16())))


def run(context: RankContext) -> None:
    call = Instance(context).call(batch(context.spec))
    if not context.params.get("strided"):
        call.run()
        return
    call.present = lambda name, tensor: torch.stack([tensor, -tensor], dim=2)[:, :, 0] if name == "x" else tensor
    with context.right_or_refused(context.case.label):
        call.run()
