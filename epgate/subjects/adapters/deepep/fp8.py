"""The FP8 cast before a normal dispatch. Low latency has the same program inside its kernel."""

import torch
from torch import Tensor

GROUP = 128
_LARGEST = 448.0
_FLOOR = 1e-4


def quantise(x: Tensor, wire: str) -> tuple[Tensor, Tensor]:
    """BF16 [T,H] -> E4M3 [T,H] and its scales: FP32 [T,H/128], or for UE8M0 int32 [T,H/512]."""
    tokens, hidden = x.shape
    groups = x.detach().float().reshape(tokens, hidden // GROUP, GROUP)
    size = groups.abs()
    amax = size.masked_fill(size.isnan(), 0.0).amax(dim=2).clamp(min=_FLOOR)
    scales = amax * (1 / _LARGEST)
    if wire == "fp8":
        # A number divided by a tensor would be a reciprocal and a product: two roundings.
        factors = torch.full_like(amax, _LARGEST) / amax
    else:
        exponents = (scales.view(torch.int32) + 0x7FFFFF) >> 23
        scales = (exponents << 23).view(torch.float32)
        factors = scales.reciprocal()
    data = (groups * factors[:, :, None]).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).reshape(tokens, hidden)
    if wire == "fp8_ue8m0":
        scales = exponents.to(torch.uint8).flatten().view(torch.int32).view(tokens, hidden // (4 * GROUP))
    return data, scales
