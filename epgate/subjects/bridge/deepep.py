"""A whole expert-parallel layer: DeepEP's dispatch, the bridge, and the canonical combine."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.adapters.deepep.build import Installed
from epgate.subjects.adapters.deepep.canonical import Canonical
from epgate.subjects.adapters.deepep.limits import NORMAL, check_setting
from epgate.subjects.bridge.gemm import Mode
from epgate.subjects.bridge.layer import Bridge
from epgate.subjects.bridge.subject import BuiltAhead
from epgate.subjects.bridge.weight_gradients import WeightGradients
from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import REFUSALS, Geometry
from epgate.subjects.transports.all_to_all import AllToAll
from epgate.subjects.transports.peers import Peers


class DeepEPBridge(BuiltAhead):
    """Every rank of `group` makes the same calls, backward included. What one rank refuses, all refuse.

    Experts' outputs return unweighted and are summed on their token's rank, so a token's bytes depend on neither the
    batch, nor the world, nor the transport.

    transport: "auto" is DeepEP where it can run this layer, and all-to-all elsewhere.
    wgrad: as for `Bridge`.
    """

    kind = "layer"
    reduction = "canonical_v1"
    features: tuple[str, ...] = ("main-grad",)
    # For the harness, whose ranks may share a GPU. A trainer's group may have any backend.
    backend = "gloo"
    deepep_class = Canonical
    strict = False

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        geometry: Geometry,
        device: torch.device | str,
        transport: Literal["auto", "all-to-all"] = "auto",
        wgrad: Mode = "add",
    ) -> None:
        if transport not in ("auto", "all-to-all"):
            raise ValueError(f"transport is {transport!r}, required 'auto' or 'all-to-all'")
        if (geometry.activation.name, geometry.format, geometry.bias) != ("swiglu", "bf16", False):
            form = f"{geometry.activation.name} in {geometry.format}{' with biases' * geometry.bias}"
            raise NotImplementedError(f"the experts are {form}, and the bridge computes swiglu in bf16 without biases")
        if geometry.weight_on_input:
            raise NotImplementedError("the layer applies routing weights to the experts' outputs, not to their inputs")
        self.geometry, self.bridge, peers = geometry, Bridge(device, wgrad=wgrad), Peers(group, device)
        obstacle = "it was not asked for" if transport == "all-to-all" else self._obstacle(peers)
        refusal = ValueError(f"this layer runs only on DeepEP, but {obstacle}") if obstacle and self.strict else None
        # A rank that lacks DeepEP must not leave the others waiting in its constructor.
        if peers.agree(f"construction of a layer with transport={transport}", refusal, flag=bool(obstacle)).flagged:
            self.mover = AllToAll(group, geometry, device).mover
            self._notes = [f"transport: all-to-all, not DeepEP ({obstacle or 'another rank cannot run it'})"]
        else:
            deepep = self.deepep_class(group, geometry, device)
            self.mover, self._notes = deepep.mover, [f"transport: {note}" for note in deepep.receipt_notes()]
        self.local_experts = geometry.experts // peers.world
        self.first_expert = peers.rank * self.local_experts

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        """BF16 x [T,H], int64 global ids [T,K] with -1, FP32 weights [T,K], this rank's [L,2I,H] and [L,H,I] -> [T,H].

        A weight that has an FP32 `main_grad` of its own shape gets its gradient added there, and no `.grad`.
        """
        sent = self.mover.dispatch(x, expert_ids, weights, problem=self._refusal(w_gate_up, w_down))
        # Each route is a row with one slot, whose score of 1 leaves the expert's output as it is.
        ids = (sent.row_experts - self.first_expert)[:, None]
        ones = torch.ones(ids.shape, dtype=torch.float32, device=ids.device)
        return self.mover.combine(self.bridge(sent.rows, ids, ones, w_gate_up, w_down), sent.handle)

    __call__ = forward

    def receipt_notes(self) -> list[str]:
        return [*self._notes, *self.bridge.notes]

    def _obstacle(self, peers: Peers) -> str | None:
        """Why DeepEP cannot run this layer on this rank, or None."""
        deepep, device = self.deepep_class, peers.device.type
        if reason := deepep.unavailable(device, peers.world, self.geometry):
            return reason
        try:
            check_setting(deepep.limits, self.geometry, peers.world, device)
        except ValueError as error:
            return str(error)
        return None

    def _refusal(self, w_gate_up: Tensor, w_down: Tensor) -> Exception | None:
        """What the bridge would raise once the rows had moved, when the other ranks could no longer be told."""
        experts, hidden, inner, bridge = (
            self.local_experts,
            self.geometry.hidden,
            self.geometry.intermediate,
            self.bridge,
        )
        try:
            require("w_gate_up", w_gate_up, torch.bfloat16, (experts, 2 * inner, hidden), bridge.device)
            require("w_down", w_down, torch.bfloat16, (experts, hidden, inner), bridge.device)
            WeightGradients(bridge.backend, bridge.wgrad).check(w_gate_up, w_down)
        except REFUSALS as error:
            return error
        return None


class StrictDeepEPBridge(DeepEPBridge):
    """The same layer over DeepEP or not at all, so it has DeepEP's limits."""

    limits: Any = Installed(NORMAL)
    strict = True

    @classmethod
    def load(cls) -> Any:
        return cls.deepep_class.load()

    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        return cls.deepep_class.unavailable(device, world, geometry) or super().unavailable(device, world, geometry)
