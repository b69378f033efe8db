"""What the adapters of other projects' libraries share."""

import gc
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import Mock

import torch

# The libraries trust their callers, so a pass of these gates is not theirs.
ARGUMENTS_NOTE = "the adapter, not the library, refuses wrong shapes, wrong dtypes and ids out of range"


def imported(name: str) -> Any:
    """Every rank pays for these imports, and the garbage collector would add a third to them."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        if collecting:
            gc.enable()


def spare_triton(*parts: str) -> None:
    """A library may import Triton kernels that are never called here, and a CPU build of torch brings no Triton."""
    for part in parts if find_spec("triton") is None else ():
        sys.modules.setdefault(part, Mock(name=part))


def triton_notes(*parts: str) -> list[str]:
    spared = " and ".join(part for part in parts if isinstance(sys.modules.get(part), Mock))
    return [f"patch: as Triton is absent, stand-ins replace {spared}, which this subject never calls"] * bool(spared)


def _raised(load: Callable[[], object], advice: str) -> str | None:
    try:
        load()
    except Exception as error:  # a broken or newer install fails in more ways than ImportError
        return f"{type(error).__name__}: {error} ({advice})"
    return None


def import_problem(load: Callable[[], object], extra: str) -> str | None:
    """Why `load` cannot import its library, for `unavailable`."""
    return _raised(load, f"install epgate's `{extra}` extra")


def cuda_import_problem(device: str, load: Callable[[], object]) -> str | None:
    """The same for a library of GPU kernels, which has no extra."""
    if device != "cuda" or not torch.cuda.is_available():
        return "it needs a CUDA device"
    return _raised(load, "docs/third-party.md says what to install")
