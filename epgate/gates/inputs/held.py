"""Tensors in safetensors files, read as they are needed: a saved case's, or a capture's."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from epgate.gates.core.chunks import Ints

Tensors = Mapping[str, Tensor]


class Held:
    """`first` takes the place of the files' tensors of the same names."""

    def __init__(self, files: Iterable[str], first: Tensors | None = None) -> None:
        opened: list[Any] = [safe_open(file, "pt") for file in files]
        self._files = {name: file for file in opened for name in file.keys()}  # noqa: SIM118 (not a dict)
        self._first = first or {}

    def __contains__(self, name: str) -> bool:
        return name in self._first or name in self._files

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = self._first[name] if name in self._first else self._files[name].get_tensor(name)
        return tensor

    def of_experts(
        self, name: str, experts: Ints, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """A new tensor [n, *shape], from the stack `name` or the entries `name.7`. One that is left out is zero."""
        whole = self[name] if name in self else None  # noqa: SIM401 (not a dict)
        stack = torch.zeros((len(experts), *shape), dtype=dtype, device=device)
        for at, expert in enumerate(experts.tolist()):
            if whole is not None:
                stack[at] = whole[expert]
            elif f"{name}.{expert}" in self:
                stack[at] = self[f"{name}.{expert}"]
        return stack
