"""Tells a rank that is compiling from one that has hung."""

import re

_PROGRAMS = re.compile(
    r"(.+-)?(gcc|g\+\+|cc|c\+\+|clang|clang\+\+)(-[\d.]+)?|cc1|cc1plus|lto1|as|ld(\.\w+)?|ninja|g?make|cmake"
    r"|nvcc|cicc|ptxas|cudafe\+\+|fatbinary|nvlink|hipcc|rustc|cargo"
)
# Compilers that run inside the rank.
_FRAMES = re.compile(
    r"/(triton/(compiler|backends/\w+/compiler|runtime/(autotuner|build))|torch/_dynamo/convert_frame"
    r"|torch/_inductor/(compile_fx|async_compile)|cutlass/base_dsl/compiler|tilelang/engine|numba/core/compiler)[/.]"
)


def is_compiler(program: str) -> bool:
    return _PROGRAMS.fullmatch(program) is not None


def in_compiler(stack_dump: str) -> bool:
    return _FRAMES.search(stack_dump) is not None
