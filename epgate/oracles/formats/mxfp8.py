"""E4M3 with an exponent byte for each 32 elements of a row. Activations may be stored alike."""

from epgate.oracles.formats.elements import E4M3, E8M0
from epgate.oracles.formats.layout import Format

MXFP8 = Format(E4M3, (1, 32), E8M0, activation_group=32)
