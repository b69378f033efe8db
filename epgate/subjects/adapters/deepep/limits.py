"""What DeepEP V1's kernels cannot take, as read from commit 567632d. Most of it would abort the device."""

from typing import Any

import torch
from torch import Tensor

from epgate.subjects.declaration import Limits
from epgate.subjects.kernels.arguments import require_even_share
from epgate.subjects.protocols import Geometry

RANKS_A_NODE = 8
MAX_ROW_BYTES = 16352  # half a row and a barrier must fit in 8 KiB of shared memory
MAX_INTERNODE_BYTES = 16368  # a row with its ids, weights, scales and source
MAX_SCALES = 128  # what DeepEP's size hints leave room for
MAX_NODES_A_TOKEN = 8

NORMAL: dict[str, Any] = {
    "devices": ("cuda",),
    "worlds": (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160),
    "width_multiple": 16,
    # The widest that every world takes: one node would take 8176.
    "max_width": 7936,
    "max_top_k": 32,
    "max_local_experts": 128,
    # Between nodes, each may hold 512.
    "max_experts": 1024,
}

LOW_LATENCY: dict[str, Any] = {
    "devices": ("cuda",),
    "backward": False,
    # NVSHMEM keeps to the ranks that it first started with, even after it is finalised.
    "subgroups": False,
    "worlds": (2, 4, *range(8, 321, 8)),
    "widths": (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192),
    "max_top_k": 11,
    # An SM serves at most 14 experts, and the smallest Hopper part has 78 SMs.
    "max_experts": 14 * 78,
    # The default queue depth allows 511, but the buffer takes 8 * experts * hidden bytes a token on every rank.
    "max_tokens": 256,
}


def check_setting(limits: dict[str, Any], geometry: Geometry, world: int, device: str) -> None:
    """Refuse a setting that DeepEP cannot run."""
    require_even_share(geometry.experts, world)
    if min(geometry.hidden, geometry.top_k) < 1:
        raise ValueError(f"hidden and top_k must be at least 1, not {geometry.hidden} and {geometry.top_k}")
    if reason := Limits(**limits).excludes(geometry, world, device):
        raise ValueError(f"DeepEP cannot run this: {reason}")


def check_row(row_bytes: int, scales: int, top_k: int, world: int) -> None:
    """Refuse a row that the normal dispatch would trap on."""
    if row_bytes % 32 or not 0 < row_bytes <= MAX_ROW_BYTES:
        raise ValueError(f"a row has {row_bytes} bytes; DeepEP takes a multiple of 32, up to {MAX_ROW_BYTES}")
    if scales > MAX_SCALES:
        raise ValueError(f"a row has {scales} scales; DeepEP's buffer has room for {MAX_SCALES}")
    if top_k > NORMAL["max_top_k"]:
        raise ValueError(f"a token has {top_k} slots; DeepEP takes {NORMAL['max_top_k']}")
    message = row_bytes + 8 + 4 * scales + 8 * top_k
    if world > RANKS_A_NODE and message > MAX_INTERNODE_BYTES:
        raise ValueError(
            f"a row and its metadata have {message} bytes; between nodes DeepEP takes {MAX_INTERNODE_BYTES}"
        )


def check_nodes(expert_ids: Tensor, experts: int, world: int) -> None:
    """Refuse a token that goes to more nodes than the internode kernels have registers for."""
    nodes = world // RANKS_A_NODE
    if min(nodes, expert_ids.shape[1]) <= MAX_NODES_A_TOKEN:
        return
    homes = expert_ids.div(experts // nodes, rounding_mode="floor")
    visited = (homes[:, :, None] == torch.arange(nodes, device=homes.device)).any(dim=1).sum(dim=1)
    if (visited > MAX_NODES_A_TOKEN).any():
        token = int(visited.argmax())
        raise ValueError(f"token {token} goes to {int(visited[token])} nodes; DeepEP takes {MAX_NODES_A_TOKEN}")


def check_distinct(expert_ids: Tensor) -> None:
    """Low latency has one place for each expert and token, so a repeated id would overrun the next. V2 traps."""
    ids = expert_ids.sort(dim=1).values
    repeated = (ids[:, 1:] == ids[:, :-1]) & (ids[:, 1:] >= 0)
    if repeated.any():
        token, at = repeated.nonzero()[0].tolist()
        raise ValueError(f"token {token} names expert {int(ids[token, at])} twice; DeepEP takes it once")
