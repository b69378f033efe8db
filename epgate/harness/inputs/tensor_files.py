"""Named arrays from .npy, .npz, .safetensors and .pt bytes. No code in a file is ever run."""

import io
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from epgate.harness.errors import UsageError
from epgate.harness.inputs.files import MIB

MAX_BYTES = 256 * MIB
MAX_VALUES = 1 << 26


def _check_unpacked_size(data: bytes) -> None:
    if data.startswith(b"PK"):
        size = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if size > MAX_BYTES:
            raise UsageError(f"the file unpacks to {size:,} bytes, and the limit is {MAX_BYTES // MIB} MiB")


def _numpy(data: bytes) -> Any:
    if not data.startswith((b"\x93NUMPY", b"PK")):
        raise UsageError("this is not a file from numpy.save or numpy.savez")
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


def _safetensors(data: bytes) -> Any:
    from safetensors.torch import load  # NumPy has no BF16

    return _as_numpy(load(data))


def _torch(data: bytes) -> Any:
    return _as_numpy(unpickled(io.BytesIO(data)))


def unpickled(file: Path | BinaryIO) -> Any:
    """What `torch.save` wrote, if that was only tensors and plain containers."""
    import torch

    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(
            "the file is damaged, or holds pickled objects other than tensors, lists and dicts, which could run code; "
            "save plain tensors, or use .safetensors"
        ) from None


def _as_numpy(loaded: Any) -> Any:
    import torch

    budget = MAX_VALUES

    def plain(value: Any) -> Any:
        nonlocal budget
        # A few bytes can describe a huge expanded view, or the same list many times over.
        budget -= value.numel() if isinstance(value, torch.Tensor) else 8
        if budget < 0:
            raise UsageError(f"the file holds more than the limit of {MAX_VALUES:,} values")
        if isinstance(value, torch.Tensor):
            return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
        if isinstance(value, dict):
            return {str(key): plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    return plain(loaded)


_LOADERS: dict[str, Callable[[bytes], Any]] = {
    ".npy": _numpy,
    ".npz": _numpy,
    ".safetensors": _safetensors,
    ".pt": _torch,
    ".pth": _torch,
}
SUFFIXES = tuple(_LOADERS)


def load_tensors(data: bytes, suffix: str) -> Any:
    """An array, or dicts and lists of arrays and numbers."""
    with parsing(suffix):
        _check_unpacked_size(data)
        return _LOADERS[suffix](data)


@contextmanager
def parsing(suffix: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UsageError:
        raise
    except Exception as error:  # each library has many exceptions of its own for a damaged file
        cause = str(error).partition("\n")[0][:200]
        raise UsageError(f"cannot be read as {suffix}: {type(error).__name__}: {cause!r}") from None
