"""E4M3 with an FP32 scale for each block of 128 x 128, as in DeepSeek-V3. The scale multiplies the code."""

import torch

from epgate.oracles.formats.elements import E4M3
from epgate.oracles.formats.layout import Format

FP8_BLOCK = Format(E4M3, (128, 128), torch.float32, activation_group=128)
