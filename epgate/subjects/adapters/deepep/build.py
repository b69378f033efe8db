"""Narrows V1's limits to the build that is installed. Releases and branches compile other sizes under one version."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from epgate.subjects.adapters.deepep import library
from epgate.subjects.adapters.deepep.limits import RANKS_A_NODE
from epgate.subjects.protocols import round_up

# Each size is a template argument, so it stands in the mangled name by which the runtime registers that kernel.
_LOW_LATENCY_WIDTH = re.compile(rb"12internode_ll7combineILb[01]ELi(\d+)E")
_NODES = re.compile(rb"9internode8dispatchILb[01]ELi(\d+)E")
# Before commit abba6ad, a row that 128 does not divide is damaged. These names came after it, each on its branch.
_AFTER_ANY_WIDTH = ("topk_idx_t", "HybridEPBuffer")


class Installed:
    """A class's `limits`: those stated, less what its package was not built for."""

    def __init__(self, stated: dict[str, Any]) -> None:
        self.stated = stated

    def __get__(self, instance: object, owner: Any) -> dict[str, Any]:
        try:
            package = owner.load()
        except library.Missing:
            return self.stated
        runtime = library.runtime_of(package.Buffer)
        if runtime is None:
            return self.stated
        any_width = any(hasattr(package, name) for name in _AFTER_ANY_WIDTH)
        return narrowed(self.stated, *compiled_sizes(str(runtime.__file__)), any_width)


@cache
def compiled_sizes(runtime: str) -> tuple[set[int], set[int]]:
    """The low-latency widths and the numbers of nodes. A port that names its kernels otherwise shows none."""
    binary = Path(runtime).read_bytes()
    return {*map(int, _LOW_LATENCY_WIDTH.findall(binary))}, {*map(int, _NODES.findall(binary))}


def narrowed(stated: dict[str, Any], widths: set[int], nodes: set[int], any_width: bool) -> dict[str, Any]:
    limits = dict(stated)
    if "widths" in stated:  # low latency, which takes any number of nodes
        limits["widths"] = tuple(width for width in stated["widths"] if width in widths) or stated["widths"]
        return limits
    if nodes:
        limits["worlds"] = tuple(w for w in stated["worlds"] if w <= RANKS_A_NODE or w // RANKS_A_NODE in nodes)
    if not any_width:
        limits["width_multiple"] = round_up(stated["width_multiple"], 128)
    return limits
