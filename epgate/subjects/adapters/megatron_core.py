"""What the adapters of Megatron-Core share."""

import warnings
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from epgate.subjects.adapters.outside import imported, spare_triton

TRITON_PARTS = ("megatron.core.transformer.moe.ops.paged_stash", "megatron.core.ssm.ops.common.causal_conv1d_varlen")


def is_at_least(release: str) -> bool:
    return Version(version("megatron-core")).release >= Version(release).release


def moe_module(name: str) -> Any:
    spare_triton(*TRITON_PARTS)
    with warnings.catch_warnings(action="ignore"):  # each of its optional GPU libraries is reported missing
        return imported(f"megatron.core.transformer.moe.{name}")
