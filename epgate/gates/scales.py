"""Are FP8 data and scale bytes exact for zero, tiny and boundary groups, in any layout and at any magnitude?"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates import fields
from epgate.gates.batch import Batch, exact_batch
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import RankContext
from epgate.gates.round_trip import fly, fly_unless_refused, new_flight
from epgate.gates.routing import Ints
from epgate.oracles.fp8 import FLOOR, GROUP, LARGEST

WIDE = 1536  # three packed words of scales, so that both their order and the order inside one show
LEAST_TOKENS = 24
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


def cases(setting: CaseBuilder) -> Iterator[Case]:
    hidden = max(setting.geometry.hidden, setting.width(WIDE))
    if setting.declared.limits.excludes(replace(setting.geometry, hidden=hidden), setting.world, setting.device):
        hidden = setting.geometry.hidden
    tokens = max(setting.geometry.max_tokens, setting.tokens(LEAST_TOKENS))
    sizes = {"hidden": hidden, "max_tokens": tokens}
    families = list(FAMILIES)
    for family in families if setting.routing == "balanced" else families[-1:]:
        yield setting.case(family, sizes=sizes, family=family)
    if setting.routing == "balanced":
        # The layout often decides which quantiser runs.
        for family in families[:2]:
            yield setting.case(f"{family}, strided", sizes=sizes, family=family, strided=True)


def _stamped(rows: Tensor, tokens: Ints) -> Tensor:
    """No two tokens may look alike on the wire. Only signs are sure to outlast FP8, and only in a finite group."""
    rows[:, :GROUP] = rows[:, :GROUP].nan_to_num(1.0, 2.0, -2.0)
    width = min(STAMP_BITS, rows.shape[1])
    signs = torch.from_numpy(1 - 2 * (tokens[:, None] >> np.arange(width) & 1))
    rows[:, :width] = rows[:, :width].copysign(signs.to(rows.dtype))
    return rows


def batch(scene: InputSpec) -> Batch:
    plain, hidden = exact_batch(scene), scene.case.geometry.hidden
    groups = -(-hidden // GROUP)
    noise, family = fields.noise(scene.seed, groups * GROUP), FAMILIES[scene.case.params["family"]]
    ends = np.cumsum(plain.routes.counts)

    def x(tokens: Ints, slots: Ints) -> Tensor:
        number = torch.from_numpy(tokens[:, None] * groups + np.arange(groups))
        rank = torch.from_numpy(np.searchsorted(ends, tokens, side="right"))
        values = family(noise(tokens, slots).double().view(len(tokens), groups, GROUP), number, rank)
        return _stamped(values.flatten(1)[:, :hidden].bfloat16(), tokens)

    return replace(plain, x=x)


def run(trial: RankContext) -> None:
    flight = new_flight(trial, trial.open(), batch(trial.scene))
    if not trial.params.get("strided"):
        fly(flight)
        return
    flight.present = lambda name, tensor: torch.stack([tensor, -tensor], dim=2)[:, :, 0] if name == "x" else tensor
    fly_unless_refused(flight)
