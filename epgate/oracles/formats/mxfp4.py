"""E2M1, two to a byte, with an exponent byte for each 32 elements of a row, as in gpt-oss."""

from epgate.oracles.formats.elements import E2M1, E8M0
from epgate.oracles.formats.layout import Format

MXFP4 = Format(E2M1, (1, 32), E8M0)
