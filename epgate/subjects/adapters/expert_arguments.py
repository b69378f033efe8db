"""Checks an expert kernel's arguments, in any format, for a library that does not."""

import torch
from torch import Tensor

from epgate.subjects.kernels.arguments import require
from epgate.subjects.protocols import Geometry, ceil_div

# The libraries assert, or trust their callers, so a pass of those gates is not theirs.
CHECKS_NOTE = "the adapter, not the library, refuses wrong shapes, wrong dtypes, strided views and ids out of range"


def require_contiguous(
    name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int | str, ...], device: torch.device
) -> None:
    require(name, tensor, dtype, shape, device)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {list(tensor.stride())}, required contiguous")


def _stored(form: str, rows: int, columns: int) -> dict[str, tuple[torch.dtype, int, int]]:
    """The dtype and the sizes of one expert's weight `w` and scales `s`."""
    e4m3, groups = torch.float8_e4m3fn, columns // 32
    return {
        "bf16": {"w": (torch.bfloat16, rows, columns)},
        "fp8-block": {"w": (e4m3, rows, columns), "s": (torch.float32, ceil_div(rows, 128), ceil_div(columns, 128))},
        "fp8-channel": {"w": (e4m3, rows, columns), "s": (torch.float32, rows, 1)},
        "mxfp8": {"w": (e4m3, rows, columns), "s": (torch.uint8, rows, groups)},
        "mxfp4": {"w": (torch.uint8, rows, columns // 2), "s": (torch.uint8, rows, groups)},
        "int4": {"w": (torch.int32, rows, columns // 8), "s": (torch.bfloat16, rows, groups)},
    }[form]


def require_experts(geometry: Geometry, device: torch.device, held: int, **given: Tensor) -> None:
    """The weights, scales and biases of `held` experts, in the geometry's form."""
    hidden, inner = geometry.hidden, geometry.intermediate
    first = 2 * inner if geometry.activation.gated else inner
    for projection, rows, columns in (("gate_up", first, hidden), ("down", hidden, inner)):
        for part, (dtype, *sizes) in _stored(geometry.format, rows, columns).items():
            require_contiguous(f"{part}_{projection}", given[f"{part}_{projection}"], dtype, (held, *sizes), device)
        if geometry.bias:
            require_contiguous(f"b_{projection}", given[f"b_{projection}"], torch.bfloat16, (held, rows), device)


def require_tokens(
    geometry: Geometry, device: torch.device, x: Tensor, expert_ids: Tensor, weights: Tensor, ids: range
) -> None:
    require_contiguous("x", x, torch.bfloat16, ("T", geometry.hidden), device)
    require_contiguous("expert_ids", expert_ids, torch.int64, (len(x), geometry.top_k), device)
    require_contiguous("weights", weights, torch.float32, expert_ids.shape, device)
    capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    if not capturing and ((expert_ids < ids.start) | (expert_ids >= ids.stop)).any():
        raise ValueError(f"an expert id is outside {ids.start} to {ids.stop - 1}")
