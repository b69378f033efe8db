"""The experts' weight gradient, added into an FP32 buffer. Replace the end of `accumulate` with a call to yours."""

from typing import Any

import torch
from torch import Tensor


def require(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype} {list(tensor.shape)}, required {dtype} {list(shape)}")


class MyWgrad:
    kind = "wgrad"

    def __init__(self, geometry: Any, device: torch.device) -> None:
        self.geometry = geometry

    def accumulate(self, grad_rows: Tensor, act_rows: Tensor, offsets: Tensor, out: Tensor) -> None:
        """[N,H] and [N,I] sorted by expert, and each expert's end offset [E]; adds into `out` [E,H,I]."""
        size = self.geometry
        require("grad_rows", grad_rows, (len(grad_rows), size.hidden), torch.bfloat16)
        require("act_rows", act_rows, (len(grad_rows), size.intermediate), torch.bfloat16)
        require("offsets", offsets, (size.experts,), torch.int32)
        require("out", out, (size.experts, size.hidden, size.intermediate), torch.float32)
        edges = [0, *offsets.tolist(), len(grad_rows)]
        if edges != sorted(edges):
            raise ValueError(f"offsets must rise from 0 to at most {len(grad_rows)}")

        for matrix, start, end in zip(out, edges, edges[1:], strict=False):
            matrix += grad_rows[start:end].float().T @ act_rows[start:end].float()
