"""DeepGEMM's grouped FP8 GEMMs and its own quantiser. The routing, the activation and the sum are plain PyTorch."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from epgate.subjects.adapters.gemm_experts import NOTES, GemmExperts
from epgate.subjects.adapters.outside import cuda_import_problem, imported
from epgate.subjects.adapters.sorted_routes import SortedRoutes
from epgate.subjects.kernels.arguments import resolved
from epgate.subjects.protocols import BadOption, Geometry, ceil_div, round_up


def _package() -> Any:
    """It has no wheel of its own, so most installations have the copy in vLLM's."""
    return imported("deep_gemm" if find_spec("deep_gemm") else "vllm.third_party.deep_gemm")


class DeepGemm(GemmExperts):
    """`layout` is "contiguous", as in prefill, or "masked". The activations' `scales` are "fp32" or "pow2"."""

    formats = ("fp8-block",)
    limits = {"devices": ("cuda",), "backward": False, "width_multiple": 128, "intermediate_multiple": 128}

    @staticmethod
    def unavailable(device: str, world: int, geometry: Geometry) -> str | None:
        return cuda_import_problem(device, _package)

    def __init__(
        self, geometry: Geometry, device: torch.device, layout: str = "contiguous", scales: str = "fp32"
    ) -> None:
        if layout not in ("contiguous", "masked"):
            raise BadOption(f"layout is {layout!r}, required contiguous or masked")
        if scales not in ("fp32", "pow2"):
            raise BadOption(f"scales is {scales!r}, required fp32 or pow2")
        self.geometry, self.device, self.layout, self.scales = geometry, resolved(device), layout, scales
        self.package = _package()

    def _product(self, rows: Tensor, codes: Tensor, scales: Tensor, routes: SortedRoutes) -> Tensor:
        package, counts, masked = self.package, routes.counts, self.layout == "masked"
        tile = package.get_mk_alignment_for_contiguous_layout()
        room = torch.full_like(counts, round_up(int(counts.max()), tile)) if masked else -(-counts // tile) * tile
        places, size = routes.places(room), int(room.sum())

        def placed(values: Tensor, fill: float) -> Tensor:
            return values.new_full((size, *values.shape[1:]), fill).index_copy_(0, places, values)

        cast, factors = package.per_token_cast_to_fp8(rows, use_ue8m0=self.scales == "pow2")
        # A transport leaves junk between the experts' rows. Here it is NaN, which must reach no result.
        given = placed(cast.view(torch.uint8), 0x7F).view(cast.dtype), placed(factors, torch.nan)
        out = rows.new_empty(size, codes.shape[1])
        if masked:
            *by_expert, into = (tensor.unflatten(0, (len(counts), -1)) for tensor in (*given, out))
            expected = ceil_div(len(rows), len(counts))
            package.m_grouped_fp8_gemm_nt_masked(tuple(by_expert), (codes, scales), into, counts.int(), expected)
        else:
            package.m_grouped_fp8_gemm_nt_contiguous(given, (codes, scales), out, placed(routes.experts.int(), -1))
        return out[places]

    def receipt_notes(self) -> list[str]:
        return [
            f"{self.package.__name__} {self.package.__version__}: {self.layout} layout, {self.scales} scales",
            *NOTES,
        ]
