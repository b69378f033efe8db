"""Four ranks send carrier words through all-to-all, and derive the metadata from what arrives."""

import torch

from epgate.gates.bridge.scale_carrier import every_byte
from epgate.oracles.metadata import scale_tiles
from epgate.subjects.bridge import Bridge, pack_scales, unpack_scales
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import RouteMover

WORLD, TOKENS, HIDDEN, GROUPS = 4, 256, 384, 12


def run_rank(rank, folder):
    scales = every_byte(WORLD * TOKENS, GROUPS)
    # Every token goes to one of the two experts on every rank.
    ids = 2 * torch.arange(WORLD) + torch.arange(TOKENS)[:, None] % 2
    mover = RouteMover(None, Geometry(HIDDEN, 2 * WORLD, WORLD, 8, TOKENS), "cpu")
    x, words = torch.zeros(TOKENS, HIDDEN, dtype=torch.bfloat16), pack_scales(scales.split(TOKENS)[rank])
    arrived = mover.dispatch(x, ids, torch.ones(ids.shape), extras=[words])
    (words,), local = arrived.extras, arrived.row_experts[:, None] % 2
    assert torch.equal(unpack_scales(words), scales)
    assert all(len(column.unique()) == 256 for sender in scales.split(TOKENS) for column in sender.T)
    meta = Bridge("cpu", block=128).metadata(local, torch.ones(local.shape), [512, 512], HIDDEN, 8, words)
    assert meta.scales.numpy().tobytes() == scale_tiles(
        scales.tolist(), GROUPS, [*range(0, 1024, 2), *range(1, 1024, 2)]
    )
