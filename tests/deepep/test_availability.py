"""Where DeepEP is not measured, and why."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from epgate.subjects.adapters.deepep import library, limits
from epgate.subjects.adapters.deepep.low_latency import LowLatency
from epgate.subjects.adapters.deepep.normal import Normal
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(hidden=4096, experts=512, top_k=10, intermediate=1024, max_tokens=24)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Pretends to have GPUs and RDMA devices, but no deep_ep."""

    def have(gpus, rdma=False, ranks_here=None):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(library, "RDMA_DEVICES", tmp_path / "infiniband")
        monkeypatch.setitem(sys.modules, "deep_ep", None)
        monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
        if rdma:
            (tmp_path / "infiniband" / "mlx5_0").mkdir(parents=True)
        if ranks_here:
            monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks_here))

    return have


@pytest.mark.parametrize("subject", [Normal, LowLatency])
@pytest.mark.parametrize(
    ("hardware", "device", "world", "reason"),
    [
        ((1,), "cpu", 8, "only on CUDA"),
        ((0,), "cuda", 8, "this machine has none"),
        ((1,), "cuda", 8, "does not import"),
        ((1,), "cuda", 16, "has 1 for 16 ranks"),
        ((8, True), "cuda", 16, "has 8 for 16 ranks"),
        ((8, False, 8), "cuda", 16, "no RDMA device"),
        ((4, True, 4), "cuda", 8, "needs 8 ranks on a node, and this one has 4"),
        ((8, True, 4), "cuda", 16, "needs 8 ranks on a node, and this one has 4"),
        ((8, True, 8), "cuda", 16, "does not import"),
    ],
)
def test_the_reason_names_what_is_missing(machine, subject, hardware, device, world, reason):
    machine(*hardware)
    assert reason in subject.unavailable(device, world, GEOMETRY)


@pytest.mark.parametrize("borrowed", ["", "from zlib import error as Config\n", "Config = torch.Graph\n"])
def test_an_imitation_on_the_path_is_not_deepep(machine, monkeypatch, tmp_path, borrowed):
    machine(1)
    copy = shutil.copy(Path(__file__).with_name("imitation.py"), tmp_path / "deep_ep.py")
    copy.write_text(copy.read_text() + borrowed)
    monkeypatch.syspath_prepend(tmp_path)
    del sys.modules["deep_ep"]
    assert "is not DeepEP" in Normal.unavailable("cuda", 8, GEOMETRY)
    with pytest.raises(library.Missing, match="is not DeepEP"):
        Normal.load()


def test_a_token_may_visit_eight_nodes_but_not_nine():
    ids = torch.tensor([[0, 1, -1, *range(64, 512, 64)], [0, 1, *range(64, 576, 64)]])
    limits.check_nodes(ids[:1], experts=768, world=96)
    with pytest.raises(ValueError, match="token 1 goes to 9 nodes"):
        limits.check_nodes(ids, experts=768, world=96)


def test_between_nodes_the_metadata_counts_against_a_row():
    limits.check_row(16352, scales=0, top_k=8, world=8)
    limits.check_row(2 * limits.NORMAL["max_width"], scales=2 + 2 * 24, top_k=24, world=16)
    with pytest.raises(ValueError, match="between nodes"):
        limits.check_row(16352, scales=0, top_k=8, world=16)
