"""The bridge as a trainer calls it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from epgate.subjects.bridge.backend import Backend
from epgate.subjects.bridge.edges import Carrier, Down, Up
from epgate.subjects.bridge.gemm import Groups, Mode, Rows, multiply_rows, multiply_weight
from epgate.subjects.bridge.metadata import (
    Metadata,
    Sizes,
    carve,
    check_counts,
    count_routes,
    derive_in_torch,
    groups_of,
    padding_of,
    sizes_of,
)
from epgate.subjects.bridge.scales import scale_bytes
from epgate.subjects.bridge.weight_gradients import WeightGradients
from epgate.subjects.kernels.arguments import require, resolved


class Stages(NamedTuple):
    out: Tensor  # [N,H]
    z: Tensor  # [P,2I]: the gated GEMM's result before SwiGLU, a node of the graph
    metadata: Metadata


class Bridge:
    """One rank's SwiGLU experts, on the rows that a dispatch delivered. It keeps compiled functions and no tensor.

    block: each expert's rows are padded to a multiple of it.
    wgrad: "beta" reads `main_grad` in the epilogue; "add" has the store do the addition.
    carrier: route score gradients through a node of their own, not straight to the source tensor.
    native: False runs everything in PyTorch.
    """

    _gradients_class = WeightGradients

    def __init__(
        self,
        device: torch.device | str,
        *,
        block: int = 1,
        wgrad: Mode = "beta",
        carrier: bool = False,
        native: bool = True,
    ) -> None:
        if type(block) is not int or block < 1:
            raise ValueError(f"block is {block!r}, required a positive int")
        if wgrad not in ("beta", "add"):
            raise ValueError(f"wgrad is {wgrad!r}, required 'beta' or 'add'")
        if not isinstance(carrier, bool) or not isinstance(native, bool):
            raise TypeError(f"carrier and native are {carrier!r} and {native!r}, required true or false")
        self.device = resolved(device)
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"device is {device}, required the CPU or a CUDA device")
        self.block, self.wgrad, self.carrier = block, wgrad, carrier
        self.backend = Backend(self.device, native)
        # For benchmarks: an int64 [1] tensor that takes the GPU's clock as the gated GEMM starts.
        self._started: Tensor | None = None

    @property
    def notes(self) -> list[str]:
        """Which path each step has taken so far, and why."""
        return self.backend.notes

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        w_gate_up: Tensor,
        w_down: Tensor,
        counts: Sequence[int] | None = None,
        scales: Tensor | None = None,
        grad_to: Tensor | None = None,
    ) -> Tensor:
        """BF16 x [N,H], local ids [N,K] with -1, FP32 scores [N,K], [L,2I,H] (gate half first), [L,H,I] -> [N,H].

        `counts` is the transport's list of routes for each expert, unaligned. With it, nothing waits for the GPU.
        A weight that has an FP32 `main_grad` of its own shape gets its gradient added there, and no `.grad`.
        x may be E4M3, with its E8M0 `scales`. Its gradient is BF16, and goes to `grad_to` [N,H], which is never read.
        """
        return self.stages(x, ids, scores, w_gate_up, w_down, counts, scales, grad_to).out

    def stages(
        self,
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        w_gate_up: Tensor,
        w_down: Tensor,
        counts: Sequence[int] | None = None,
        scales: Tensor | None = None,
        grad_to: Tensor | None = None,
    ) -> Stages:
        """As calling the bridge, with what lies between the two GEMMs."""
        meta = self.gated(x, ids, scores, w_gate_up, counts, scales)
        # What the gated GEMM does not need is checked while it runs.
        require("w_down", w_down, torch.bfloat16, (len(w_gate_up), x.shape[1], meta.post.shape[1]), self.device)
        gradients = self._gradients_class(self.backend, self.wgrad)
        gradients.check(w_gate_up, w_down)
        z = Up.apply(self._source(x, grad_to), w_gate_up, self._rows(x, meta, scales), gradients, meta)  # type: ignore[no-untyped-call]
        edge = self._router_edge(scores, meta)
        out = Down.apply(z, edge, w_down, gradients, meta, (w_gate_up, w_down))  # type: ignore[no-untyped-call]
        return Stages(out, z, meta)

    def gated(
        self,
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        w_gate_up: Tensor,
        counts: Sequence[int] | None = None,
        scales: Tensor | None = None,
    ) -> Metadata:
        """The prepared launch: derive the metadata, and run the gated GEMM into its `pre` and `post`. No gradient."""
        if counts is None:
            self._check_gated(x, ids, scores, w_gate_up, counts, scales)
            counts = count_routes(ids, len(w_gate_up))
        # The GPU idles until the launch, so that comes first: native code checks what it reads, and writes only to
        # its own allocation. The checks that name a cause run behind it, and their error replaces any other.
        try:
            # Native code refuses -1. A negative count must not reach the device, where it would end the context.
            routes, block = sum(counts) if min(counts) >= 0 else -1, self.block
            padded = routes if block == 1 else routes + padding_of(counts, block)
            arena = self.backend.gated(
                ids, scores, scales, routes, padded, block, len(counts), x, w_gate_up, self._started
            )
        finally:
            self._check_gated(x, ids, scores, w_gate_up, counts, scales)
            _, width, hidden = w_gate_up.shape
            sizes = sizes_of(counts, ids.numel(), self.block, width // 2, False)
        meta, path = self._derived(arena, ids, scores, scales, sizes, hidden)
        if isinstance(arena, str):
            path = f"not used: {path}"
            with torch.no_grad():
                multiply_rows(
                    self.backend, self._rows(x, meta, scales), groups_of(meta), w_gate_up, meta.pre, meta.post
                )
        self.backend.ran("prepared launch", path)
        return meta

    def metadata(
        self,
        ids: Tensor,
        scores: Tensor,
        counts: Sequence[int],
        hidden: int,
        intermediate: int,
        scales: Tensor | None = None,
        *,
        fp8: bool = False,
    ) -> Metadata:
        """The metadata and unwritten gated outputs, for a GEMM of your own. `fp8` makes the outputs block-scaled."""
        self._check_routes(ids, scores)
        if type(hidden) is not int or type(intermediate) is not int or min(hidden, intermediate) < 1:
            raise ValueError(f"hidden and intermediate are {hidden!r} and {intermediate!r}, required positive ints")
        sizes = sizes_of(counts, ids.numel(), self.block, intermediate, fp8)
        arena = self.backend.route(
            ids, scores, scales, sizes.routes, sizes.padded, self.block, sizes.experts, hidden, intermediate, fp8
        )
        return self._derived(arena, ids, scores, scales, sizes, hidden)[0]

    @torch.no_grad()
    def accumulate(self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        """FP32 out [L,M,N] += grad_rows[:, M]^T @ act_rows[:, N], by expert. `offsets` are int32 [L] ends.

        Checking the offsets waits for the device. The backward pass, which made its own, does not.
        """
        require("grad_rows", grad_rows, torch.bfloat16, ("rows", "M"), self.device)
        require("act_rows", act_rows, torch.bfloat16, (len(grad_rows), "N"), self.device)
        require("offsets", offsets, torch.int32, ("L",), self.device)
        require("out", out, torch.float32, (len(offsets), grad_rows.shape[1], act_rows.shape[1]), self.device)
        bounds = torch.nn.functional.pad(offsets, (1, 0))
        listed = [*bounds.tolist(), len(grad_rows)]
        if listed != sorted(listed):
            raise ValueError(f"offsets must not decrease, and must lie between 0 and the {len(grad_rows)} rows")
        groups = Groups(bounds[:-1], bounds[1:], len(grad_rows))
        multiply_weight(self.backend, Rows(grad_rows), Rows(act_rows), groups, out, self.wgrad)

    def _check_routes(self, ids: Tensor, scores: Tensor) -> None:
        dtype = torch.int32 if getattr(ids, "dtype", None) == torch.int32 else torch.int64
        require("ids", ids, dtype, ("N", "K"), self.device)
        require("scores", scores, torch.float32, ids.shape, self.device)
        if not ids.shape[1]:
            raise ValueError("ids has no slots, required at least one")

    def _check_gated(
        self, x: Tensor, ids: Tensor, scores: Tensor, w_gate_up: Tensor, counts: object, scales: Tensor | None
    ) -> None:
        self._check_routes(ids, scores)
        fp8 = getattr(x, "dtype", None) == torch.float8_e4m3fn
        if fp8 and scales is None:
            raise TypeError(f"x is {x.dtype}, which needs its scales")
        require("x", x, torch.float8_e4m3fn if fp8 else torch.bfloat16, (ids.shape[0], "H"), self.device)
        require("w_gate_up", w_gate_up, torch.bfloat16, ("L", "2I", x.shape[1]), self.device)
        experts, width, hidden = w_gate_up.shape
        if width % 2 or not (experts and width and hidden):
            raise ValueError(f"w_gate_up has shape {[experts, width, hidden]}, required a non-empty [L, 2I, H]")
        if isinstance(counts, (list, tuple)) and len(counts) != experts:
            raise ValueError(f"there are {len(counts)} counts for {experts} experts")

    def _derived(
        self, arena: Tensor | str, ids: Tensor, scores: Tensor, scales: Tensor | None, sizes: Sizes, hidden: int
    ) -> tuple[Metadata, str]:
        """The native operation's results, or the fallback's if it gave a reason instead, and the path's name."""
        if scales is not None:
            scales = scale_bytes(scales, len(ids), hidden, self.device)
        if isinstance(arena, str):
            check_counts(ids, sizes)
            meta, path = derive_in_torch(ids, scores, scales, sizes), f"PyTorch fallback ({arena})"
        else:
            meta, path = carve(arena, ids, scales, sizes), self.backend.native
        self.backend.ran("metadata", path)
        return meta, path

    def _rows(self, x: Tensor, meta: Metadata, scales: Tensor | None) -> Rows:
        if scales is None or x.dtype == torch.bfloat16:
            return Rows(x, meta.gather)
        return Rows(x, meta.gather, scale_bytes(scales, x.shape[0], x.shape[1], self.device).contiguous())

    def _source(self, x: Tensor, grad_to: Tensor | None) -> Tensor:
        """The tensor that the rows' gradient goes to."""
        if grad_to is not None:
            require("grad_to", grad_to, torch.bfloat16, x.shape, self.device)
            return grad_to
        if x.requires_grad and x.dtype != torch.bfloat16:
            raise ValueError(f"x is {x.dtype}, to which autograd would round its gradient: pass a BF16 `grad_to`")
        return x

    def _router_edge(self, scores: Tensor, meta: Metadata) -> Tensor:
        """The tensor that the down projection gives dscore to."""
        direct = scores.is_contiguous() and not self.carrier
        self.backend.ran("router scores", "direct edge" if direct else "carrier")
        edge: Tensor = scores if direct else Carrier.apply(scores, meta)  # type: ignore[no-untyped-call]
        return edge
