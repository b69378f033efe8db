"""Where DeepEP is not measured, and why."""

import shutil
import sys
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from epgate.subjects.adapters.deepep import library, limits
from epgate.subjects.adapters.deepep.link import Link
from epgate.subjects.adapters.deepep.low_latency import LowLatency
from epgate.subjects.adapters.deepep.normal import Normal, NormalUE8M0
from epgate.subjects.adapters.deepep.v2 import library as v2
from epgate.subjects.adapters.deepep.v2.native import V2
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


@pytest.fixture
def install(machine, monkeypatch, tmp_path):
    """A package shaped like DeepEP, on one Hopper GPU. Its runtime's file holds these bytes."""

    def install(name, binary=b"", runtime_name="deep_ep_cpp", **more):
        machine(1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H200")
        runtime, file = ModuleType(runtime_name), tmp_path / "runtime.so"
        file.write_bytes(binary)
        vars(runtime).update({name: object}, __file__=str(file), __loader__=ExtensionFileLoader("runtime", str(file)))
        wrapper = type(name, (), {"dispatch": eval("lambda: None", {"runtime": runtime})})
        monkeypatch.setitem(sys.modules, "deep_ep", SimpleNamespace(**{name: wrapper}, **more))

    return install


def kernels(widths, nodes):
    names = [f"_ZN7deep_ep12internode_ll7combineILb0ELi{width}ELi11ELi4EEEvPv" for width in widths]
    return "\0".join(names + [f"_ZN7deep_ep9internode8dispatchILb1ELi{n}ELb0ELi16384EEEv" for n in nodes]).encode()


def test_the_limits_are_those_of_release_1_2_1_where_that_is_installed(install):
    install("Buffer", kernels((2048, 2560, 4096, 5120, 6144, 7168, 8192), (2, 4, 8, 16, 18, 20)))
    assert {*limits.LOW_LATENCY["widths"]} - {*LowLatency.limits["widths"]} == {3072}
    assert {*limits.NORMAL["worlds"]} - {*Normal.limits["worlds"]} == {24, 48, 96}
    assert (Normal.limits["width_multiple"], NormalUE8M0.limits["width_multiple"]) == (128, 512)


@pytest.mark.parametrize("binary", [kernels(limits.LOW_LATENCY["widths"], (2, 3, 4, 6, 8, 12, 16, 18, 20)), b""])
def test_a_full_build_and_one_that_shows_no_sizes_keep_the_stated_limits(install, binary):
    install("Buffer", binary, topk_idx_t=torch.int64)
    assert (Normal.limits, LowLatency.limits) == (limits.NORMAL, limits.LOW_LATENCY)


def test_uccl_cannot_share_a_gpu(install):
    install("Buffer", runtime_name="uccl.ep")
    assert "LOCAL_RANK" in Normal.unavailable("cuda", 8, GEOMETRY)


@pytest.mark.parametrize("name", ["ElasticBuffer", "EPBuffer"])
def test_v2_is_found_under_either_name_and_needs_an_nccl_that_shares_gpus(install, monkeypatch, name):
    install(name)
    monkeypatch.setattr(v2, "nccl_code", lambda: 23007)
    assert V2.unavailable("cuda", 16, GEOMETRY) is None
    assert "it has no Buffer" in Normal.unavailable("cuda", 8, GEOMETRY)
    monkeypatch.setattr(v2, "nccl_code", lambda: 23004)
    assert "not NCCL 2.30.4" in V2.unavailable("cuda", 16, GEOMETRY)


def test_v1_earns_no_receipt_as_v2(install):
    install("Buffer")
    assert "it has no EPBuffer or ElasticBuffer" in V2.unavailable("cuda", 8, GEOMETRY)


@pytest.mark.parametrize(("world", "sent"), [(8, 23), (16, 24)])
def test_between_nodes_a_row_has_an_even_number_of_scales(world, sent):
    link, words = Link.__new__(Link), []
    link.package, link.world = None, world

    def call(name, payload, *_, **__):
        if name != "dispatch":
            return [None] * 4
        words.append(payload[1].shape[1])
        return [payload, None, None, [], None]

    link._call = call
    scales = torch.rand(3, 23)
    arrival = link.dispatch(torch.zeros(3, 23 * 128, dtype=torch.uint8), torch.zeros(3, 1), world, None, scales)
    assert words == [sent] and torch.equal(arrival.scales, scales)
