"""E4M3 with an FP32 scale for each output channel. Activations may get one for each token."""

import torch

from epgate.oracles.formats.elements import E4M3
from epgate.oracles.formats.layout import WHOLE_ROW, Format

FP8_CHANNEL = Format(E4M3, (1, WHOLE_ROW), torch.float32, activation_group=WHOLE_ROW)
