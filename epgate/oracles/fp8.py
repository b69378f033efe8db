"""The FP8 cast of a dispatch, as DeepEP defines it, worked out in FP64 with no FP8 type.

For each group of 128 channels, with every operation rounded to FP32:

    amax  = the largest magnitude, but at least 1e-4
    scale = amax * (1/448)
    data  = x * (448 / amax), rounded to E4M3, nearest with ties to even, saturating

With power-of-two scales, `scale` is raised to the next power of two unless it is one, and data = x / scale.
"""

import torch
from torch import Tensor

GROUP = 128
LARGEST = 448.0
FLOOR = 1e-4


def _fp32(value: Tensor) -> Tensor:
    return value.float().double()


def e4m3(value: Tensor) -> Tensor:
    """The uint8 codes of finite FP64 numbers."""
    size = value.abs().clamp(max=LARGEST)
    # Subnormals share the lowest binade's step, and a mantissa that rounds up to 16 carries into the exponent.
    binade = torch.frexp(size.clamp(min=2.0**-6)).exponent - 1
    steps = torch.round(size * torch.exp2(3.0 - binade.double()))
    return (8 * (binade + 6) + steps + 128 * value.signbit()).to(torch.uint8)


def cast(groups: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    """Finite BF16 [..., 128] -> uint8 codes [..., 128] and FP32 scales [...]."""
    values = groups.double()
    floor, inverse = _fp32(torch.tensor([FLOOR, 1 / LARGEST], dtype=torch.float64)).tolist()
    amax = values.abs().amax(dim=-1).clamp(min=floor)
    scales = _fp32(amax * inverse)
    if power_of_two:
        mantissa, exponent = torch.frexp(scales)
        scales = torch.exp2(exponent.double() - (mantissa == 0.5).double())
        factors = 1 / scales
    else:
        factors = _fp32(torch.full_like(amax, LARGEST) / amax)
    return e4m3(_fp32(values * factors[..., None])), scales.float()


def ue8m0(scales: Tensor) -> Tensor:
    """The uint8 codes of powers of two: 127 stands for 1."""
    return (torch.frexp(scales).exponent + 126).to(torch.uint8)
