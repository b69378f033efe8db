"""The weights of MXFP4 with the activations of block FP8, as in DeepSeek-V4."""

from epgate.oracles.formats.elements import E2M1, E8M0
from epgate.oracles.formats.layout import Format

MXFP4_FP8 = Format(E2M1, (1, 32), E8M0, activation_group=128)
