"""Whole numbers from -8 to 7, stored plus 8 and eight to a word, with a BF16 scale for each 32, as in Kimi-K2.5."""

import torch

from epgate.oracles.formats.elements import INT4
from epgate.oracles.formats.layout import Format

INT4_GROUPS = Format(INT4, (1, 32), torch.bfloat16)
