"""Which environment variables a receipt binds, and how it records their values."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from epgate.harness.provenance.privacy import is_secret
from epgate.receipts.schema import Variable

# Bound whether or not anyone was seen to ask. A star means that no other variable with that prefix was set.
STEERING = (
    *("NCCL_*", "NVSHMEM_*", "EP_*", "DEEP_EP_*", "DEEPEP_*", "CUBLAS_*", "CUBLASLT_*"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCH_BLAS_PREFER_CUBLASLT"),
    *("TORCH_NCCL_AVOID_RECORD_STREAMS", "DISABLE_ADDMM_CUDA_LT"),
)
# Bound when the subject ran a build tool or a compiler.
BUILDING = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")
# Bound when it used torch.compile, which reads these when someone first imports it.
COMPILING = ("TORCHINDUCTOR_*", "TORCHDYNAMO_*", "TORCH_COMPILE_*")
# Bound on a GPU. Each puts work in one order or keeps memory from being used again, and so can hide a race.
ORDERING = (
    *("CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS"),
    *("PYTORCH_NO_CUDA_MEMORY_CACHING", "TORCH_NCCL_BLOCKING_WAIT"),
)
A_PATH = "a path"

_INCIDENTAL = re.compile(
    # Who and where this process is.
    r"(LOCAL_|GROUP_|ROLE_|NODE_|EP_)?(RANK|WORLD_SIZE)|EP_SIZE|ROLE_NAME|NNODES|MASTER_(ADDR|PORT)|HOSTNAME"
    r"|(TORCHELASTIC|PET|SLURM|OMPI|PMI|PMIX|RAY|KUBERNETES|EPGATE|PYTEST|GITHUB|CONDA|XDG|LC|SSH)_\w+"
    r"|\w+_VISIBLE_DEVICES|\w+_SOCK(ET)?_IFNAME|NCCL_(HOSTID|IB_HCA|COMM_ID)|NVSHMEM_HCA_(LIST|PE_MAPPING)"
    r"|\w+_(LOCAL|GLOBAL|NODE|[DTPE]P)_RANK(_LOCAL)?|\w+_(HOST|MASTER|LOOPBACK)_(IP|ADDR)|\w+_PORT|\w+_COMPILE_THREADS"
    r"|USER|USERNAME|LOGNAME|SHELL|SHLVL|_|CI|(G?OMP|KMP)_\w+|(MKL|OPENBLAS|GOTO|NUMEXPR)_NUM_THREADS|MAX_JOBS"
    # Where things are. What was found there is bound.
    r"|(\w+_)?HOME|(OLD)?PWD|TE?MP(DIR)?|(LD_LIBRARY_|PYTHON|CUDA_)?PATH|LD_PRELOAD|VIRTUAL_ENV|TORCH_EXTENSIONS_DIR"
    r"|\w*CACHE_(DIR|PATH|ROOT)|HF_\w+_CACHE|VLLM_(CONFIG_ROOT|RPC_BASE_PATH|ASSETS_CACHE)"
    r"|(EP_)?(NCCL|NVSHMEM)_(ROOT|(ROOT_)?DIR)"
    # What is printed, and what images and launchers set on their own.
    r"|TERM|COLORTERM|(NO|FORCE)_COLOR|COLUMNS|LINES|LANG|LANGUAGE|TZ|PYTHON(UNBUFFERED|DONTWRITEBYTECODE)"
    r"|(NCCL|NVSHMEM)_DEBUG\w*|\w*(LOG_?LEVEL|VERBOSITY)|TORCH_LOGS\w*|\w+_LOGGING_\w+|(NCCL|NVSHMEM|CUBLAS)_VERSION"
    r"|(TORCH_)?NCCL_ASYNC_ERROR_HANDLING"
    # How things are downloaded and reported.
    r"|(HF_HUB|HF_XET|WANDB|TOKENIZERS)_\w+|HF_ENDPOINT|TRANSFORMERS_OFFLINE|DO_NOT_TRACK|(?i:(https?|all|no)_proxy)"
)
_SWITCH = re.compile(r"-?\d{0,3}|true|false|yes|no|on|off", re.IGNORECASE)


def is_incidental(name: str) -> bool:
    """Whether it differs between honest launches of the same code."""
    return bool(_INCIDENTAL.fullmatch(name))


def holds_secret(name: str, value: str) -> bool:
    return not _SWITCH.fullmatch(value) and is_secret(name, value)


def recorded(name: str, value: str | None) -> str | None:
    """A value as a receipt may hold it. A secret counts as unset, since even its digest would help to guess it."""
    if value is None or holds_secret(name, value):
        return None
    if _SWITCH.fullmatch(value):
        return value
    if all(map(os.path.isabs, value.split(os.pathsep))) and " -" not in value:
        return A_PATH
    return "sha256:" + hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest()


def difference(bound: Sequence[Variable], environment: Mapping[str, str], ignored: Collection[str]) -> str | None:
    """How this environment differs from the one that was measured, or None."""
    expected = {variable.name: variable for variable in bound if not variable.name.endswith("*")}
    prefixes = tuple(variable.name[:-1] for variable in bound if variable.name.endswith("*"))
    unmeasured = (name for name in environment if name.startswith(prefixes) and not is_incidental(name))
    for name in sorted({*expected, *unmeasured}):
        variable, here = expected.get(name) or Variable(name=name), recorded(name, environment.get(name))
        if here not in (variable.value, *variable.set_to) and not any(fnmatchcase(name, p) for p in ignored):
            then, now = _words(variable.value), _words(here)
            return f"the variable {name} was {then}, and is {now if now != then else 'set to another'} here"
    return None


def _words(value: str | None) -> str:
    if value is None:
        return "unset"
    return "set to a value" if value.startswith("sha256:") else value if value == A_PATH else repr(value)
