"""Faults in activations, biases, weighted inputs and shards."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from epgate.subjects.faults import fault
from epgate.subjects.faults.forms_sound import AnyForm


class _Only(AnyForm):
    features: tuple[str, ...] = ()


@fault("forward")
class ClampDropped(_Only):
    """Ignores `swiglu_limit`."""

    activations = ("swiglu-clamp",)

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return silu(gate) * up


@fault("activation")
class UpClampedOnlyAbove(_Only):
    """Clamps up as it does the gate, with no lower limit."""

    activations = ("swiglu-clamp",)

    def up(self, up: Tensor) -> Tensor:
        return up.clamp(max=self.limit)


@fault("gradients")
class ClampPassesGradient(_Only):
    """Clamps the gate in the forward pass only."""

    activations = ("swiglu-clamp",)

    def gate(self, gate: Tensor) -> Tensor:
        return silu(gate.detach().clamp(max=self.limit) + (gate - gate.detach()))


@fault("activation")
class ClampedBeforeSilu(_Only):
    """Clamps the gate before SiLU, where the model clamps after it."""

    activations = ("swiglu-clamp-after",)

    def gate(self, gate: Tensor) -> Tensor:
        return silu(gate.clamp(max=self.limit))


@fault("activation")
class AlphaDropped(_Only):
    """Takes SiLU for the sigmoid of 1.702 times the gate."""

    activations = ("swiglu-oai",)

    def gate(self, gate: Tensor) -> Tensor:
        return silu(gate.clamp(max=self.limit))


@fault("activation")
class OneAddedBeforeClamp(_Only):
    """Adds 1 to up before the clamp, and not after it."""

    activations = ("swiglu-oai",)

    def up(self, up: Tensor) -> Tensor:
        return (up + 1).clamp(-self.limit, self.limit)


@fault("activation")
class SigmoidOfSoftClip(_Only):
    """Takes SiTU's sigmoid of the gate after its tanh, and not before."""

    activations = ("situ",)

    def gate(self, gate: Tensor) -> Tensor:
        beta = self.geometry.activation.beta or 1.0
        return silu(beta * torch.tanh(gate / beta))


@fault("activation")
class QuickGelu(_Only):
    """Gates with the sigmoid approximation of GELU."""

    activations = ("geglu",)

    def gate(self, gate: Tensor) -> Tensor:
        return gate * (1.702 * gate).sigmoid()


@fault("activation")
class GeluByErf(_Only):
    """Gates with the erf form of GELU, where the model has the tanh form."""

    activations = ("geglu",)

    def gate(self, gate: Tensor) -> Tensor:
        return gelu(gate)


@fault("activation")
class SquareWithoutRelu(_Only):
    """Squares negative values too."""

    activations = ("relu2",)

    def square(self, up: Tensor) -> Tensor:
        return up.square()


class _Biased(AnyForm):
    activations = ("swiglu-oai",)
    features = ("bias",)


@fault("forward")
class DownBiasUnweighted(_Biased):
    """Adds the down projection's bias without the routing weight."""

    def weighted(self, rows: Tensor, shares: Tensor, experts: Tensor, stacks: dict[str, Tensor]) -> Tensor:
        rest = {name: stack for name, stack in stacks.items() if name != "b_down"}
        return super().weighted(rows, shares, experts, rest) + stacks["b_down"][experts]


@fault("forward")
class BiasInterleaved(_Biased):
    """Reads `b_gate_up` as gate and up by turns, while the weights are in halves."""

    def read(self, stacks: dict[str, Tensor]) -> dict[str, Tensor]:
        stacks = super().read(stacks)
        return {**stacks, "b_gate_up": stacks["b_gate_up"].unflatten(1, (-1, 2)).mT.flatten(1)}


@fault("gradients")
class DownBiasLeftOutOfWeightGradient(_Biased):
    """Leaves the down bias out of the gradient of the routing weights."""

    def weighted(self, rows: Tensor, shares: Tensor, experts: Tensor, stacks: dict[str, Tensor]) -> Tensor:
        rest = {name: stack for name, stack in stacks.items() if name != "b_down"}
        return super().weighted(rows, shares, experts, rest) + stacks["b_down"][experts] * shares.detach()


@fault("forward")
class WeightOnOutputAlways(AnyForm):
    """Weighs the output, though the model weighs the input."""

    activations = ("swiglu",)
    features = ("weight-on-input",)

    def weighted(self, rows: Tensor, shares: Tensor, experts: Tensor, stacks: dict[str, Tensor]) -> Tensor:
        return self.experts(rows, experts, stacks) * shares


class _Sharded(AnyForm):
    activations = ("swiglu",)
    features = ("expert-map",)


@fault("shard")
class ShardTakenAsOneBlock(_Sharded):
    """Takes its experts to follow one another from the first that it holds."""

    def local_ids(self, expert_ids: Tensor, expert_map: Tensor) -> Tensor:
        local = expert_ids - (expert_map >= 0).nonzero()[0]
        return local.masked_fill((expert_ids < 0) | (local < 0) | (local >= self.local), -1)


@fault("shard")
class InactiveSlotIndexesTheMap(_Sharded):
    """Looks the id -1 up in the map, so that on the last shard an inactive slot runs an expert."""

    def local_ids(self, expert_ids: Tensor, expert_map: Tensor) -> Tensor:
        return expert_map[expert_ids].long()
