"""The sonic-moe package's `moe_general_routing_inputs`, on a Hopper GPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.kernels.arguments import require, resolved
from epgate.subjects.kernels.launch import aligned
from epgate.subjects.protocols import Geometry

_PATCH = (
    "patched: each autotuner (quack's gemm, gemm_gated and gemm_dgated; sonic-moe's token gather) is cut to its first "
    "configuration that it would try on Hopper; other configurations are not measured"
)


@cache
def _load() -> Any:
    """The package, with one configuration in each autotuner. Tuning takes minutes for every new row count."""
    import sonicmoe
    from quack import gemm_interface
    from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel

    for tuner in (gemm_interface.gemm_tuned, gemm_interface.gemm_gated_tuned, gemm_interface.gemm_dgated_tuned):
        tuner.configs = [next(entry for entry in tuner.configs if _can_gather(entry.kwargs["config"]))]
    # At real widths the package prunes tiles of fewer elements.
    tiles = token_gather_sum_kernel.configs
    token_gather_sum_kernel.configs = [next(t for t in tiles if t.kwargs["BLOCK_H"] * t.kwargs["BLOCK_K"] >= 1024)]
    return sonicmoe


def _can_gather(config: Any) -> bool:
    return (
        config.device_capacity == 9 and config.cluster_n == 1 and not (config.swap_ab or config.is_dynamic_persistent)
    )


class SonicMoe:
    """`concat_layout=False` interleaves gate and up rows first, which is the package's default layout."""

    kind = "experts"
    # TMA moves rows of whole 16-byte units.
    limits = {"devices": ("cuda",), "width_multiple": 8, "intermediate_multiple": 8}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        if device != "cuda" or not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
            return "sonic-moe needs a Hopper GPU"
        try:
            _load()
        except Exception as error:  # a broken or newer install fails in more ways than ImportError
            return f"{type(error).__name__}: {error} (docs/third-party.md says how to install sonic-moe)"
        return None

    def __init__(self, geometry: Geometry, device: torch.device, concat_layout: bool = True) -> None:
        self.package, self.device, self.concat_layout = _load(), resolved(device), concat_layout
        self.notes = {_PATCH}

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        # The package trusts its caller, so the adapter does the checking.
        require("x", x, torch.bfloat16, ("T", "H"), self.device)
        require("expert_ids", expert_ids, torch.int64, (len(x), "K"), self.device)
        require("weights", weights, torch.float32, expert_ids.shape, self.device)
        require("w_down", w_down, torch.bfloat16, ("E", x.shape[1], "I"), self.device)
        experts, hidden, intermediate = w_down.shape
        require("w_gate_up", w_gate_up, torch.bfloat16, (experts, 2 * intermediate, hidden), self.device)
        if hidden % 8 or intermediate % 8:
            raise ValueError(f"hidden and intermediate are {hidden} and {intermediate}, required multiples of 8")
        if ((expert_ids < -1) | (expert_ids >= experts)).any():
            raise ValueError(f"an expert id is outside -1 to {experts - 1}")

        token, slot = (expert_ids >= 0).nonzero(as_tuple=True)
        if not len(token):
            self.notes.add("a call with no active slot is answered by the adapter, not by sonic-moe")
            nothing = sum(tensor[:0].sum() for tensor in (x, weights, w_gate_up, w_down))
            return torch.zeros_like(x) + nothing
        if not self.concat_layout:
            w_gate_up = w_gate_up.unflatten(1, (2, intermediate)).transpose(1, 2).flatten(1, 2)
        out: Tensor = self.package.moe_general_routing_inputs(
            aligned(x),
            weights[token, slot],
            token.int(),
            expert_ids[token, slot].int(),
            aligned(w_gate_up).permute(1, 2, 0),
            None,
            aligned(w_down).permute(1, 2, 0),
            None,
            experts,
            torch.cuda.current_stream(self.device).cuda_stream,
            self.package.enums.ActivationType.SWIGLU,
            concat_layout=self.concat_layout,
        )[0]
        if out.requires_grad:
            out.register_hook(aligned)
        return out

    def receipt_notes(self) -> list[str]:
        return sorted(self.notes)
