"""The bridge behind the `experts` and `wgrad` protocols."""

import torch
from torch import Tensor

from epgate.subjects.bridge.backend import library_for
from epgate.subjects.bridge.gemm import Mode
from epgate.subjects.bridge.layer import Bridge
from epgate.subjects.bridge.metadata import Metadata
from epgate.subjects.bridge.scales import pack_scales, unpack_scales
from epgate.subjects.protocols import Geometry


class BuiltAhead:
    @classmethod
    def unavailable(cls, device: str, world: int, geometry: Geometry) -> str | None:
        """It runs anywhere. This is asked once, before any rank starts, so a first compile counts against no case."""
        if device == "cpu" or torch.cuda.is_available():
            library_for(torch.device(device))
        return None


class BridgeExperts(BuiltAhead):
    """The whole path: metadata, prepared gated GEMM, down projection, router edge and weight gradients."""

    kind = "experts"
    features: tuple[str, ...] = ("main-grad", "scale-carrier", "metadata", "prepared-launch", "router-edge")
    bridge_class = Bridge

    def __init__(
        self,
        geometry: Geometry,
        device: torch.device,
        block: int = 1,
        wgrad: Mode = "beta",
        carrier: bool = False,
        native: bool = True,
    ) -> None:
        self.geometry, self.native = geometry, native
        self.bridge = self.bridge_class(device, block=block, wgrad=wgrad, carrier=carrier, native=native)
        self._variants = {(block, carrier, native): self.bridge}

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        return self.bridge(x, expert_ids, weights, w_gate_up, w_down)

    def forward_stages(
        self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor, carrier: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        bridge = self._variant(self.bridge.block, carrier, self.native)
        out, z, metadata = bridge.stages(x, expert_ids, weights, w_gate_up, w_down)
        return out, z, metadata.scores

    def metadata(
        self, ids: Tensor, scores: Tensor, counts: list[int], scales: Tensor | None, block: int, fp8: bool, native: bool
    ) -> Metadata:
        bridge = self._variant(block, self.bridge.carrier, native and self.native)
        return bridge.metadata(ids, scores, counts, self.geometry.hidden, self.geometry.intermediate, scales, fp8=fp8)

    def pack_scales(self, scales: Tensor) -> Tensor:
        return pack_scales(scales)

    def unpack_scales(self, words: Tensor) -> Tensor:
        return unpack_scales(words)

    def receipt_notes(self) -> list[str]:
        return sorted({note for bridge in self._variants.values() for note in bridge.notes})

    def _variant(self, block: int, carrier: bool, native: bool) -> Bridge:
        if (key := (block, carrier, native)) not in self._variants:
            device, wgrad = self.bridge.device, self.bridge.wgrad
            self._variants[key] = self.bridge_class(device, block=block, wgrad=wgrad, carrier=carrier, native=native)
        return self._variants[key]


class WgradBeta(BuiltAhead):
    """The epilogue reads the accumulator and stores the sum."""

    kind = "wgrad"
    mode: Mode = "beta"

    def __init__(self, geometry: Geometry, device: torch.device, native: bool = True) -> None:
        self.bridge = Bridge(device, wgrad=self.mode, native=native)

    def accumulate(self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        self.bridge.accumulate(grad_rows, act_rows, offsets, out)

    def receipt_notes(self) -> list[str]:
        return self.bridge.notes


class WgradAdd(WgradBeta):
    """The store does the addition: a TMA reduce on Hopper."""

    mode: Mode = "add"
