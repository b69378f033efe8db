"""`python launch_ranks.py SCRIPT WORLD FOLDER [ARGUMENT...]` calls the script's `run_rank` on real gloo ranks."""

import os
import runpy
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def rank_main(rank, run_rank, world, folder, arguments):
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=300), world, rank)
    run_rank(rank, folder, *arguments)
    dist.barrier()
    dist.destroy_process_group()
    (folder / f"finished-{rank}").touch()


if __name__ == "__main__":
    script, world, folder, *arguments = sys.argv[1:]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(dict.fromkeys(("GLOO_SOCKET_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"), loopback))
    os.environ["NVSHMEM_REMOTE_TRANSPORT"] = "none"
    torch.set_num_threads(1)
    sys.path[:1] = [str(Path(script).parent), str(Path(__file__).parents[1])]
    shared = (runpy.run_path(script)["run_rank"], int(world), Path(folder), arguments)
    torch.multiprocessing.start_processes(rank_main, shared, int(world), start_method="fork")
