"""One weight as a file stores it: plain, or as codes and scales whose types and shapes tell the format."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.harness.errors import UsageError
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.formats.elements import E8M0, Element
from epgate.oracles.formats.layout import Stored

PLAIN_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
SAME_BYTES = {"mxfp4": ("mxfp4", "mxfp4-fp8")}


@dataclass(frozen=True)
class Weight:
    """Logically [N,K]. Its tensors are as a subject takes them, without the axis of experts."""

    format: str
    codes: Tensor  # in "bf16", the values
    scales: Tensor | None = None
    global_scales: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        per_word = 1 if self.scales is None else QUANTISED_FORMATS[self.format].element.per_word
        return self.codes.shape[0], self.codes.shape[1] * per_word

    def values(self) -> Tensor:
        """Rounded to BF16."""
        if self.scales is None:
            return self.codes
        more = None if self.global_scales is None else self.global_scales[None]
        return QUANTISED_FORMATS[self.format].decode(Stored(self.codes[None], self.scales[None], more))[0].bfloat16()

    def above(self, up: "Weight") -> "Weight":
        """The gate and up in one weight. It is plain if a block of scales would span both."""
        rows = 1 if self.scales is None else QUANTISED_FORMATS[self.format].block[0]
        if self.scales is None or up.scales is None or self.format != up.format or self.shape[0] % rows:
            return Weight("bf16", torch.cat([self.values(), up.values()]))
        both = [one for one in (self.global_scales, up.global_scales) if one is not None]
        codes, scales = torch.cat([self.codes, up.codes]), torch.cat([self.scales, up.scales])
        return Weight(self.format, codes, scales, torch.cat([one.flatten() for one in both]) if both else None)

    def in_halves(self) -> "Weight":
        """From rows that are gate and up by turns."""
        if self.scales is None or len(self.scales) != len(self.codes):
            return Weight("bf16", in_halves(self.values()))
        return Weight(self.format, in_halves(self.codes), in_halves(self.scales), self.global_scales)


def in_halves(rows: Tensor) -> Tensor:
    return torch.cat([rows[0::2], rows[1::2]])


def quantised(name: str, codes: Tensor, scales: Tensor, global_scales: Tensor | None) -> Weight:
    unknown = UsageError(
        f"{name} is {codes.dtype} {list(codes.shape)} with scales of {scales.dtype} {list(scales.shape)}"
        f"{'' if global_scales is None else ' and a global scale'}, which is no format that epgate knows"
    )
    codes = codes.flatten(1) if codes.dim() == 3 and codes.dtype == torch.uint8 else codes  # gpt-oss's blocks
    codes = codes.view(torch.uint8) if codes.dtype == torch.int8 and scales.element_size() == 1 else codes
    if codes.dim() != 2 or not codes.numel():
        raise unknown
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    if scales.dim() < 2 or scales.numel() == 1:  # for each channel, or one for all
        scales = scales.reshape(-1, 1).expand(len(codes), 1) if scales.numel() in (1, len(codes)) else scales
    for format, layout in QUANTISED_FORMATS.items():
        grid = layout.grid(len(codes), codes.shape[1] * layout.element.per_word)
        if (codes.dtype, scales.shape, global_scales is not None) != (layout.element.dtype, grid, layout.global_scale):
            continue
        if isinstance(layout.scale, Element):
            if scales.dtype != layout.scale.dtype:
                continue
        elif scales.dtype == torch.uint8 or scales.dtype in PLAIN_FLOATS:
            scales = (E8M0.decode(scales) if scales.dtype == torch.uint8 else scales).to(layout.scale)
        else:
            continue
        if global_scales is not None and (global_scales.numel() not in (1, 2) or len(codes) % global_scales.numel()):
            break
        found = Weight(format, codes, scales.contiguous(), None if global_scales is None else global_scales.float())
        more = None if found.global_scales is None else found.global_scales[None]
        spoilt = codes.dtype == torch.float8_e4m3fn and (codes.view(torch.uint8) & 0x7F == 0x7F).any()
        if spoilt or not layout.scales(scales.contiguous()[None], more).isfinite().all():
            raise UsageError(f"{name} or its scales hold NaN or infinity")
        return found
    raise unknown
