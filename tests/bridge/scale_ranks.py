"""Four ranks send carrier words through all-to-all, and derive the metadata from what arrives."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from epgate.gates.bridge.scale_carrier import every_byte
from epgate.oracles.metadata import scale_tiles
from epgate.subjects.bridge import Bridge, pack_scales, unpack_scales
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.routes import RouteMover

WORLD, TOKENS, HIDDEN, GROUPS = 4, 256, 384, 12


def rank_main(rank):
    store = dist.FileStore(sys.argv[1], WORLD)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=120))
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
    dist.barrier()
    os.write(1, b"intact\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(rank_main, nprocs=WORLD, start_method="fork")
