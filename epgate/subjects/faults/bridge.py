"""Faults between the receive buffer and the GEMMs. Each is the real bridge with one thing done wrong."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.bridge import Bridge, Metadata
from epgate.subjects.bridge.gemm import Groups, Rows, multiply_rows, multiply_weight
from epgate.subjects.bridge.layer import Stages
from epgate.subjects.bridge.metadata import groups_of
from epgate.subjects.bridge.subject import BridgeExperts
from epgate.subjects.bridge.weight_gradients import WeightGradients
from epgate.subjects.faults import fault, sound
from epgate.subjects.protocols import Geometry


@sound
class PaddedBridgeInTorch(BridgeExperts):
    """The bridge with every option turned the other way."""

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        super().__init__(geometry, device, block=4, wgrad="add", carrier=True, native=False)


class _TransposedGradients(WeightGradients):
    def compute(self, name: str, weight: Tensor, left: Rows, right: Rows, groups: Groups) -> Tensor | None:
        main_grad = self.main_grad(name, weight)
        if name != "w_down" or main_grad is None:
            return super().compute(name, weight, left, right, groups)
        experts, hidden, intermediate = main_grad.shape
        multiply_weight(self.backend, right, left, groups, main_grad.view(experts, intermediate, hidden), self.mode)
        return None


class _Transposing(Bridge):
    _gradients_class = _TransposedGradients


@fault("training")
class BridgeTransposedWrite(BridgeExperts):
    """Writes the [E,H,I] down-projection gradient into `main_grad` through an [E,I,H] view."""

    bridge_class = _Transposing


@fault("scale-carrier")
class ScalesThroughFloat(BridgeExperts):
    """Converts each carrier word to FP32 and back, which rounds its low byte."""

    def pack_scales(self, scales: Tensor) -> Tensor:
        return super().pack_scales(scales).float().clamp(max=2**31 - 128).int()


@fault("scale-carrier")
class ScalesBigEndian(BridgeExperts):
    """Puts a word's first group in its highest byte, both ways, so that a round trip looks right."""

    def pack_scales(self, scales: Tensor) -> Tensor:
        return super().pack_scales(self.unpack_scales(super().pack_scales(scales)))

    def unpack_scales(self, words: Tensor) -> Tensor:
        return super().unpack_scales(words).view(*words.shape, 4).flip(2).flatten(1)


@fault("scale-carrier")
class ScalesPaddedSilently(BridgeExperts):
    """Pads a row of scales that does not fill its last word, instead of refusing it."""

    def pack_scales(self, scales: Tensor) -> Tensor:
        spare = -scales.shape[1] % 4
        return super().pack_scales(torch.nn.functional.pad(scales, (0, spare)) if spare else scales)


class _EditedMetadata(BridgeExperts):
    def metadata(
        self, ids: Tensor, scores: Tensor, counts: list[int], scales: Tensor | None, block: int, fp8: bool, native: bool
    ) -> Metadata:
        return self.edit(super().metadata(ids, scores, counts, scales, block, fp8, native), native)

    def edit(self, meta: Metadata, native: bool) -> Metadata:
        raise NotImplementedError


@fault("metadata")
class FallbackNumbersPadding(_EditedMetadata):
    """The fallback numbers padding TK, TK+1 and so on, where the native operation writes TK."""

    def edit(self, meta: Metadata, native: bool) -> Metadata:
        padding = meta.scatter == len(meta.reverse)
        return meta if native else meta._replace(scatter=meta.scatter + padding * (padding.cumsum(0) - 1).int())


@fault("metadata")
class IdleExpertOffsetUnwritten(_EditedMetadata):
    """The native operation never writes an idle expert's offset, which stays zero."""

    def edit(self, meta: Metadata, native: bool) -> Metadata:
        if native:
            meta.offsets[:-1].masked_fill_(meta.offsets[:-1] == meta.ends, 0)
        return meta


@fault("metadata")
class ScaleTilesRowMajor(_EditedMetadata):
    """Both paths store a scale tile's rows in order, not interleaved by 32."""

    def edit(self, meta: Metadata, native: bool) -> Metadata:
        return meta._replace(scales=meta.scales.unflatten(2, (32, 4, 4)).transpose(2, 3).flatten(2))


@fault("metadata")
class GatedOutputsOverlap(_EditedMetadata):
    """Gives the activation the first part of the preactivation's memory."""

    def edit(self, meta: Metadata, native: bool) -> Metadata:
        return meta._replace(post=meta.pre.flatten()[: meta.post.numel()].view(meta.post.shape))


class _Remembering(Bridge):
    """Keeps the memory that it was first given for each key, as a cached descriptor would."""

    def kept(self, key: object, tensor: Tensor) -> Tensor:
        memory: dict[object, Tensor] = vars(self).setdefault("memory", {})
        return memory.setdefault(key, tensor.detach())


class _StaleInput(_Remembering):
    def gated(self, x: Tensor, *rest: Any, **options: Any) -> Metadata:
        return super().gated(self.kept(x.shape, x), *rest, **options)


@fault("prepared-launch")
class InputDescriptorCached(BridgeExperts):
    """Reuses the descriptor of x whenever the shape is the same."""

    bridge_class = _StaleInput


class _StaleShape(_Remembering):
    def gated(self, x: Tensor, *rest: Any, **options: Any) -> Metadata:
        inside = torch.arange(len(x), device=x.device)[:, None] < len(self.kept(x.data_ptr(), x))
        return super().gated(x.detach() * inside, *rest, **options)


@fault("prepared-launch")
class ShapeCachedByAddress(BridgeExperts):
    """Reuses the descriptor of x whenever the address is the same, so rows past the old shape read as zero."""

    bridge_class = _StaleShape


class _StaleWeight(Bridge):
    def gated(self, x: Tensor, ids: Tensor, scores: Tensor, w_gate_up: Tensor, *rest: Any, **options: Any) -> Metadata:
        view = vars(w_gate_up).setdefault("prepared_view", w_gate_up.detach())
        return super().gated(x, ids, scores, view, *rest, **options)


@fault("prepared-launch")
class WeightAddressCached(BridgeExperts):
    """Attaches the weight's address to the parameter, and misses that its storage has moved."""

    bridge_class = _StaleWeight


class _OneWorkspace(_Remembering):
    def gated(self, *inputs: Any, **options: Any) -> Metadata:
        meta = super().gated(*inputs, **options)
        workspace = self.kept(meta.pre.shape, meta.pre)
        workspace.data.copy_(meta.pre)
        return meta._replace(pre=workspace)


@fault("prepared-launch")
class GatedOutputReused(BridgeExperts):
    """Writes every microbatch's z to one buffer, while earlier ones still need theirs for backward."""

    bridge_class = _OneWorkspace


class _FirstStream(Bridge):
    def gated(self, x: Tensor, ids: Tensor, scores: Tensor, w_gate_up: Tensor, *rest: Any, **options: Any) -> Metadata:
        meta = super().gated(x, ids, scores, w_gate_up, *rest, **options)
        caller = torch.cuda.current_stream()
        first = vars(self).setdefault("stream", caller)
        meta.post.zero_()
        first.wait_stream(caller)
        with torch.cuda.stream(first):
            multiply_rows(self.backend, Rows(x, meta.gather), groups_of(meta), w_gate_up, meta.pre, meta.post)
        return meta


@fault("prepared-launch")
class StreamCached(BridgeExperts):
    """Launches the gated GEMM on the stream of its first call."""

    limits = {"devices": ("cuda",)}
    bridge_class = _FirstStream


class _FirstSource(Bridge):
    def _router_edge(self, scores: Tensor, meta: Metadata) -> Tensor:
        first: Tensor = vars(self).setdefault("sources", {}).setdefault(scores.shape, scores)
        return super()._router_edge(scores.detach() + (first - first.detach()), meta)


@fault("router-edge")
class ScoreSourceCached(BridgeExperts):
    """Sends every microbatch's score gradient to the first microbatch's source tensor."""

    bridge_class = _FirstSource


class _RoundedCarrier(Bridge):
    def _router_edge(self, scores: Tensor, meta: Metadata) -> Tensor:
        edge = super()._router_edge(scores, meta)
        if self.carrier and edge.requires_grad:
            edge.register_hook(lambda grad: grad.bfloat16().float())
        return edge


@fault("router-edge")
class CarrierRoundsGradient(BridgeExperts):
    """The carrier path rounds dscore to BF16, and the direct edge does not."""

    bridge_class = _RoundedCarrier


class _AttachedScores(Bridge):
    def stages(self, x: Tensor, ids: Tensor, scores: Tensor, *rest: Any, **options: Any) -> Stages:
        out, z, meta = super().stages(x, ids, scores, *rest, **options)
        return Stages(out, z, meta._replace(scores=scores.flatten()[meta.source]))


@fault("router-edge")
class MetadataScoresDifferentiable(BridgeExperts):
    """Leaves the metadata's scores attached to the router, a second edge for any consumer to fall into."""

    bridge_class = _AttachedScores
