"""SwiGLU experts with one non-zero weight a row, whose answers are exact and need no GEMM to find.

The gate reads an even column times 32. With those columns of x at 1 or more, the sigmoid is 1 in FP32, so an output
is plus or minus the product of two columns of x. Which two differs for every expert, column and seed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

GAIN = 32.0


@dataclass(frozen=True)
class Wired:
    gate_from: Tensor  # int64 [E,I], columns of x
    up_from: Tensor
    up_sign: Tensor  # [E,I]
    down_from: Tensor  # int64 [E,H], columns of the activation
    down_sign: Tensor

    @staticmethod
    def draw(seed: int, experts: int, hidden: int, intermediate: int) -> "Wired":
        generator = torch.Generator().manual_seed(seed)

        def below(limit: int, width: int) -> Tensor:
            return torch.randint(limit, (experts, width), generator=generator)

        return Wired(
            2 * below((hidden + 1) // 2, intermediate),
            below(hidden, intermediate),
            2.0 * below(2, intermediate) - 1,
            below(intermediate, hidden),
            2.0 * below(2, hidden) - 1,
        )

    def weights(self, experts: Tensor) -> tuple[Tensor, Tensor]:
        """BF16 [n,2I,H], gate half first, and [n,H,I]."""
        intermediate, hidden = self.gate_from.shape[1], self.down_from.shape[1]
        sign = self.up_sign[experts]
        values = torch.cat([torch.full_like(sign, GAIN), sign / GAIN], dim=1)
        columns = torch.cat([self.gate_from[experts], self.up_from[experts]], dim=1)
        return _spread(values, columns, hidden), _spread(self.down_sign[experts], self.down_from[experts], intermediate)

    def forward(self, x: Tensor, experts: Tensor) -> Tensor:
        """Rows [n,H] and each one's expert -> BF16 [n,H]."""
        gate, up = self._hidden(x, experts)
        return ((gate * up).gather(1, self.down_from[experts]) * self.down_sign[experts]).bfloat16()

    def input_gradient(self, x: Tensor, experts: Tensor, d_y: Tensor) -> Tensor:
        """BF16 [n,H] for output gradients `d_y`."""
        d_gate, d_up, _ = self._slopes(x, experts, d_y)
        d_x = torch.zeros(x.shape).scatter_add_(1, self.gate_from[experts], d_gate * GAIN)
        return d_x.scatter_add_(1, self.up_from[experts], d_up * self.up_sign[experts] / GAIN).bfloat16()

    def weight_gradient(self, x: Tensor, expert: int, d_y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One expert's gate, up and down gradients in FP64, summed over all of its rows."""
        d_gate, d_up, act = (part.double() for part in self._slopes(x, torch.full((len(x),), expert), d_y))
        return d_gate.T @ x.double(), d_up.T @ x.double(), d_y.double().T @ act

    def _hidden(self, x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = (x.gather(1, source[experts]).float() for source in (self.gate_from, self.up_from))
        return gate * GAIN, up * self.up_sign[experts] / GAIN

    def _slopes(self, x: Tensor, experts: Tensor, d_y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gate, up = self._hidden(x, experts)
        d_act = torch.zeros_like(gate).scatter_add_(1, self.down_from[experts], d_y.float() * self.down_sign[experts])
        return d_act * up, d_act * gate, gate * up


def _spread(values: Tensor, columns: Tensor, width: int) -> Tensor:
    dense = torch.zeros(*values.shape, width, dtype=torch.bfloat16)
    return dense.scatter_(2, columns[:, :, None], values.bfloat16()[:, :, None])
