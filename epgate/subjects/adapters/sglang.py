"""SGLang's `ep_gather`, the Triton kernel that combines expert outputs in serving."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch
from torch import Tensor

from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.protocols import Geometry

# Where releases have kept it, newest first.
_HOMES = ("sglang.kernels.ops.moe.ep_moe_kernels", "sglang.srt.layers.moe.ep_moe.kernels")


def load_ep_gather() -> Callable[..., None]:
    """The library's own function, or an ImportError that says why not."""
    if find_spec("sglang") is None:
        raise ImportError("sglang is not installed")
    reasons = []
    for home in _HOMES:
        try:
            return cast(Callable[..., None], import_module(home).ep_gather)
        except Exception as error:  # its import loads native libraries, which fail in many ways
            reasons.append(f"{home}: {type(error).__name__}: {error}")
    raise ImportError(f"sglang's ep_gather cannot be imported ({'; '.join(reasons)})")


class EpGather:
    """The kernel's source multiplies and adds, and its compiler fuses the two: the gates measure whether it did."""

    kind = "combine"
    reduction = "canonical_v1"
    limits = {"backward": False, "devices": ["cuda"], "width_multiple": 128}
    features = ("cuda-graph",)

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        try:
            load_ep_gather()
        except ImportError as error:
            return str(error)
        return None

    def __init__(self, geometry: Geometry, device: torch.device) -> None:
        if geometry.hidden % 128:
            raise ValueError(f"ep_gather needs a hidden size that is a multiple of 128, not {geometry.hidden}")
        self.geometry = geometry
        self.device = resolved(device)
        self._ep_gather = load_ep_gather()

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Tensor:
        require("rows", rows, torch.bfloat16, ("N", self.geometry.hidden), self.device)
        require("slot_to_row", slot_to_row, torch.int64, ("T", self.geometry.top_k), self.device)
        require("weights", weights, torch.float32, slot_to_row.shape, self.device)
        # The kernel checks no index, and ignores the stride of every last dimension.
        if not torch.cuda.is_current_stream_capturing() and ((slot_to_row < -1) | (slot_to_row >= len(rows))).any():
            raise ValueError(f"slot_to_row claims a row outside -1 to {len(rows) - 1}")
        out = rows.new_empty((len(slot_to_row), self.geometry.hidden))
        index = slot_to_row.contiguous()
        # Of the expert ids it reads only the sign, which the rows' numbers share.
        self._ep_gather(rows.contiguous(), index, weights.contiguous(), index, out)
        return out

    def receipt_notes(self) -> list[str]:
        version = import_module("sglang").__version__
        return [f"sglang {version}, {self._ep_gather.__module__}.ep_gather"]
