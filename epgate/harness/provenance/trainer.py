"""What a trainer's process has, outside the subject's code, that the ranks did not have."""

import ast
import os
import re
import sys
from collections.abc import Iterator, Sequence

from epgate.harness.provenance.places import find_module
from epgate.receipts.schema import Code, Receipt

# Libraries take another path where one of these is installed. For any other, a warning will do.
KERNELS = re.compile(
    r"deep_ep|deep_gemm|triton(_kernels)?|flashinfer\w*|transformer_engine\w*|apex|grouped_gemm|megablocks|kernels"
    r"|sgl_kernel|pplx_kernels|aiter|torchao|fbgemm_gpu|liger_kernel|cutlass|quack|sonicmoe|tilelang|nvshmem|mori"
)


def new_modules(code: Code, doubts: list[str]) -> Iterator[str]:
    for name in code.absent:
        if find_module(name, sys.path):
            yield f"it was measured without {name}, which it would import here"
    for name in code.failed_imports:
        if sys.modules.get(name):
            yield f"{name} failed to import when it was measured, and is imported here"
        elif "." not in name or name.rpartition(".")[0] not in code.failed_imports:
            doubts.append(f"{name} failed to import when it was measured. If it works here, that path is not measured")
    found = [name for name in code.absent_for_libraries if find_module(name, sys.path)]
    for name in filter(KERNELS.fullmatch, found):
        yield f"it was measured without {name}, which one of its libraries would import here"
    if found:
        doubts.append(f"Its libraries can import these here, and could not when it was measured: {', '.join(found)}")


def lost_modules(code: Code, tree: ast.Module) -> Iterator[str]:
    """Bound ones that this loaded module tried to import and did not get, so that it has taken its fallback."""
    bound = {module.partition(".")[0] for library in code.libraries for module in library.modules}
    bound |= {file.module for file in code.files if file.module}
    for node in tree.body:
        match node:
            case ast.Try([ast.Import([ast.alias(name), *_]) | ast.ImportFrom(str(name), _, 0), *_]):
                module = name if name in bound else name.partition(".")[0]
                if module in bound and module not in sys.modules and module not in code.failed_imports:
                    yield f"{module} was imported when it was measured, and failed to import here"


def new_plugins(receipt: Receipt, objects: Sequence[str]) -> Iterator[str]:
    """A plugin replaces NCCL's network, or its choice of algorithm."""
    if receipt.setting.backend == "nccl" and receipt.format > 1:
        code = receipt.subject.code
        bound = [file.path for file in code.files] + [name for library in code.libraries for name in library.objects]
        for name in sorted({*map(_stem, objects)} - {*map(_stem, bound)}):
            if name.startswith("libnccl-"):
                yield f"it was measured without the NCCL plugin {name}, which is loaded here"


def switches(receipt: Receipt) -> Iterator[str]:
    """Doubts only: the subject may not depend on a switch, or may set it itself."""
    torch = sys.modules.get("torch")
    multiplies = receipt.setting.device == "cuda" and receipt.subject.kind not in ("transport", "combine", "bridge")
    if torch and torch.get_default_dtype() != torch.float32:
        yield f"This process makes new tensors in {torch.get_default_dtype()}, and a run makes them in torch.float32"
    if multiplies and torch and torch.backends.cuda.matmul.fp32_precision == "tf32":
        yield "This process lets torch multiply FP32 matrices in TF32, which a run does only if the subject asks for it"


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".so")[0]
