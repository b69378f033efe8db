"""The whole world's tokens beside the FP64 layer, for inputs on which no answer is exact."""

from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.gates.redundant.loaded import Source
from epgate.oracles.layer import Layer, moe_layer


@dataclass(frozen=True)
class Unsharded:
    x: Tensor  # [G,H]
    ids: Tensor  # [G,K]
    weights: Tensor  # [G,K]
    grad: Tensor  # [G,H], of the output
    source: Source

    def inputs(self, tokens: slice, device: torch.device) -> list[Tensor]:
        return [part[tokens].to(device, copy=True) for part in (self.x, self.ids, self.weights)]

    def of_tokens(self, tokens: slice) -> tuple[Layer, Layer]:
        """The output and input gradients of these tokens: values, and magnitudes."""
        return moe_layer(self.x[tokens], self.ids[tokens], self.weights[tokens], self._expert, self.grad[tokens])

    def of_experts(self, experts: range) -> tuple[Layer, Layer]:
        """The weight gradients of these experts, over every rank's tokens: values, and magnitudes."""
        ids = self.ids.masked_fill((self.ids < experts.start) | (self.ids >= experts.stop), -1)
        return moe_layer(self.x, ids, self.weights, self._expert, self.grad)

    def _expert(self, number: int) -> tuple[Tensor, Tensor]:
        w_gate_up, w_down = self.source(torch.tensor([number]))
        return w_gate_up[0], w_down[0]
