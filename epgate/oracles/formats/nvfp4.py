"""E2M1 with an E4M3 scale for each 16 elements of a row, times one FP32 scale for each of gate, up and down."""

from epgate.oracles.formats.elements import E2M1, E4M3
from epgate.oracles.formats.layout import Format

NVFP4 = Format(E2M1, (1, 16), E4M3, global_scale=True)
