"""What a trainer's process has, outside the subject's code, that the ranks did not have."""

import os
import re
import sys
from collections.abc import Iterator, Sequence

from epgate.harness.provenance.places import find_module
from epgate.receipts.schema import Code, Receipt

# Libraries take another path where one of these is installed. For any other, a warning will do.
_KERNELS = re.compile(
    r"deep_ep|deep_gemm|triton(_kernels)?|flashinfer\w*|transformer_engine\w*|apex|grouped_gemm|megablocks|kernels"
    r"|sgl_kernel|pplx_kernels|aiter|torchao|fbgemm_gpu|liger_kernel|cutlass|quack|sonicmoe|tilelang|nvshmem|mori"
)


def new_modules(code: Code, doubts: list[str]) -> Iterator[str]:
    for name in code.absent:
        if find_module(name, sys.path):
            yield f"it was measured without {name}, which it would import here"
    found = [name for name in code.absent_for_libraries if find_module(name, sys.path)]
    for name in filter(_KERNELS.fullmatch, found):
        yield f"it was measured without {name}, which one of its libraries would import here"
    if found:
        doubts.append(f"Its libraries can import these here, and could not when it was measured: {', '.join(found)}")


def new_plugins(receipt: Receipt, objects: Sequence[str]) -> Iterator[str]:
    """A plugin replaces NCCL's network, or its choice of algorithm."""
    if receipt.setting.backend == "nccl" and receipt.format > 1:
        code = receipt.subject.code
        bound = [file.path for file in code.files] + [name for library in code.libraries for name in library.objects]
        for name in sorted({*map(_stem, objects)} - {*map(_stem, bound)}):
            if name.startswith("libnccl-"):
                yield f"it was measured without the NCCL plugin {name}, which is loaded here"


def switches(receipt: Receipt) -> Iterator[str]:
    """Doubts only: the subject may multiply nothing in FP32, or set the switch itself."""
    torch = sys.modules.get("torch")
    multiplies = receipt.setting.device == "cuda" and receipt.subject.kind not in ("transport", "combine", "bridge")
    if multiplies and torch and torch.backends.cuda.matmul.fp32_precision == "tf32":
        yield "This process lets torch multiply FP32 matrices in TF32, which a run does only if the subject asks for it"


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".so")[0]
