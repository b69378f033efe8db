"""The adapters' logic on the imitation, and on DeepEP itself where it can run."""

from pathlib import Path

import pytest

from epgate.subjects.adapters.deepep.library import obstacle
from epgate.subjects.adapters.deepep.v2 import library as v2

HERE = Path(__file__).parent


@pytest.mark.parametrize(("device", "world"), [("cpu", 4), ("cuda", 8)], ids=["imitation", "deepep"])
def test_every_check_holds_on_every_rank(on_ranks, device, world):
    if device == "cuda" and (reason := obstacle(world, low_latency=True)):
        pytest.skip(reason)
    assert on_ranks(HERE / "on_ranks.py", world, device) == world


@pytest.mark.parametrize("device", ["cpu", "cuda"], ids=["imitation", "deepep"])
def test_every_check_of_v2_holds_on_every_rank(on_ranks, monkeypatch, device):
    if device == "cuda":
        if reason := v2.obstacle(4):
            pytest.skip(reason)
        for name in ("NCCL_MULTI_RANK_GPU_ENABLE", "NCCL_IB_DISABLE"):
            monkeypatch.setenv(name, "1")
        monkeypatch.setenv("NCCL_NVLS_ENABLE", "0")
    assert on_ranks(HERE / "on_ranks_v2.py", 4, device) == 4
