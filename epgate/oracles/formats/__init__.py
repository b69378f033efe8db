"""What the bytes of each quantised weight format mean, by name."""

from epgate.oracles.formats.fp8_block import FP8_BLOCK
from epgate.oracles.formats.fp8_channel import FP8_CHANNEL
from epgate.oracles.formats.int4 import INT4_GROUPS
from epgate.oracles.formats.layout import Format
from epgate.oracles.formats.mxfp4 import MXFP4
from epgate.oracles.formats.mxfp4_fp8 import MXFP4_FP8
from epgate.oracles.formats.mxfp8 import MXFP8
from epgate.oracles.formats.nvfp4 import NVFP4

QUANTISED_FORMATS: dict[str, Format] = {
    "fp8-block": FP8_BLOCK,
    "fp8-channel": FP8_CHANNEL,
    "mxfp8": MXFP8,
    "mxfp4": MXFP4,
    "mxfp4-fp8": MXFP4_FP8,
    "int4": INT4_GROUPS,
    "nvfp4": NVFP4,
}
