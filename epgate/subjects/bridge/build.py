"""Builds the native library on first use, into the user's cache. Any number of processes may ask at once."""

import contextlib
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = {
    "cpu": ["cpu.cc", "-O2", "-fopenmp-simd", "-fPIC", "-fvisibility=hidden"],
    "cuda": ["cuda.cu", "-O3", "-gencode=arch=compute_90a,code=sm_90a", "-Xcompiler=-fPIC,-fvisibility=hidden"],
}
_BUILD_SECONDS = 600


class _Unavailable(Exception):
    """The message goes into receipts, so it names no path."""


@cache
def library(device_type: str) -> tuple[Any, str]:
    """The loaded module and what runs it, or None and the reason. A failure is not retried in this process."""
    try:
        import tvm_ffi
    except ImportError:
        return None, "apache-tvm-ffi is not installed"
    try:
        path = _built(device_type, tvm_ffi)
        return tvm_ffi.load_module(str(path)), f"apache-tvm-ffi {tvm_ffi.__version__}"
    except _Unavailable as reason:
        return None, str(reason)
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        detail = getattr(error, "stderr", None) or error
        warnings.warn(f"the bridge runs in PyTorch, because its native code failed: {detail}", stacklevel=2)
        return None, "the native library could not be built or loaded"


def _built(device_type: str, tvm_ffi: Any) -> Path:
    source, *flags = _FLAGS[device_type]
    # The compiler is no part of the key, so that a cache filled on one machine serves others that have none.
    key = hashlib.sha256(repr((flags, tvm_ffi.__version__, platform.machine(), platform.system())).encode())
    for file in sorted(_SOURCES.iterdir()):
        key.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    target = (
        Path(os.environ.get("EPGATE_CACHE") or Path(home, "epgate")) / f"bridge-{device_type}-{key.hexdigest()[:24]}.so"
    )
    if not target.exists():
        runtime = Path(tvm_ffi.libinfo.find_libtvm_ffi()).parent
        includes = [
            f"-I{path}" for path in (tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path())
        ]
        command = [_compiler(device_type), "-std=c++17", "-shared", *flags, *includes, str(_SOURCES / source)]
        _build_once([*command, f"-L{runtime}", "-ltvm_ffi"], target.absolute())
    return target


def _build_once(command: Sequence[str], target: Path) -> None:
    """The lock only saves work. The rename is what keeps a half-written library from ever being seen."""
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        if target.exists():
            return
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            subprocess.run([*command, "-o", draft], check=True, capture_output=True, text=True, timeout=_BUILD_SECONDS)
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(target)


def _compiler(device_type: str) -> str:
    if device_type == "cuda":
        home = os.environ.get("CUDA_HOME")
        names = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    else:
        names = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    for name in names:
        if found := shutil.which(name):
            return found
    raise _Unavailable("nvcc was not found" if device_type == "cuda" else "no C++ compiler was found")
