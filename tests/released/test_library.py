"""The kernels, the bridge and redundant experts, as a trainer imports them."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file

import epgate
from epgate.subjects import lifetime
from epgate.subjects.adapters.sonic_moe import SonicMoe
from epgate.subjects.bridge import Bridge, Metadata, pack_scales, unpack_scales
from epgate.subjects.faults import fault
from epgate.subjects.faults.experts import DownGradientTransposed
from epgate.subjects.faults.redundant_sound import GathersEverything
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.kernels.delivery import DeliveryError, admit_delivery
from epgate.subjects.protocols import Geometry
from epgate.subjects.redundant.checkpoint import read_experts
from epgate.subjects.redundant.subject import RedundantExperts
from epgate.subjects.transports.all_to_all import AllToAll

CPU = torch.device("cpu")
GEOMETRY = Geometry(hidden=128, experts=3, top_k=2, intermediate=32, max_tokens=5)
IDS = torch.tensor([[0, -1], [1, 0], [-1, -1], [2, 1], [0, 2]])
COUNTS = [3, 2, 2]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


X, WEIGHTS, GATE_UP, DOWN = normal(5, 128), normal(5, 2).float(), normal(3, 64, 128) / 8, normal(3, 128, 32) / 8


def assert_is_the_layer(out):
    gate, up = torch.einsum("th,tkih->tki", X.float(), GATE_UP[IDS].float()).chunk(2, dim=2)
    rows = torch.einsum("tki,tkhi->tkh", torch.nn.functional.silu(gate) * up, DOWN[IDS].float())
    torch.testing.assert_close(out.float(), (rows * (WEIGHTS * (IDS >= 0))[..., None]).sum(1), atol=0.1, rtol=0.05)


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield dist.group.WORLD
    lifetime.run_cleanups()
    dist.destroy_process_group()


def test_the_names():
    assert set(epgate.__all__) >= {"NotAdmitted", "Report", "UsageError", "gate_tests", "require_admitted", "run"}
    assert Geometry(128, 3, 2, 32, 5) == GEOMETRY
    assert [cls.kind for cls in (SonicMoe, DownGradientTransposed)] == ["experts"] * 2
    assert fault("its-name")(GathersEverything).kind == "redundant"


@pytest.mark.parametrize("admitted", [False, True])
def test_the_canonical_combine(admitted):
    rows, weights = torch.ones(3, 64, dtype=torch.bfloat16, requires_grad=True), torch.ones(2, 2, requires_grad=True)
    out = canonical_combine_v1(rows, torch.tensor([[2, 0], [-1, 1]]), weights, admitted=admitted)
    out.sum().backward()
    assert (out[:, 0].tolist(), weights.grad.tolist()) == ([2, 1], [[64, 64], [0, 64]])


def test_delivery_admission():
    one = torch.tensor([1])
    arguments = {"slot_to_row": one[None] - 1, "expert_ids": one[None], "rank": 0, "sent": one, "received": one}
    admit_delivery(labels=torch.tensor([[0, 0, 0, 1]], dtype=torch.int32), **arguments)
    with pytest.raises(DeliveryError, match=r"^labels"):
        admit_delivery(labels=torch.tensor([[0, 0, 0, 2]], dtype=torch.int32), **arguments)


def test_all_to_all(group):
    transport = AllToAll(group, GEOMETRY, CPU)
    rows, row_experts, handle = transport.dispatch(X, IDS, torch.ones(5, 2))
    assert row_experts.bincount().tolist() == COUNTS
    assert torch.equal(transport.combine(rows, handle), X * (IDS >= 0).sum(1, keepdim=True))


@pytest.mark.parametrize("options", [{}, {"block": 128, "wgrad": "add", "carrier": True, "native": False}])
def test_the_bridge(options):
    bridge, down = Bridge("cpu", **options), DOWN.clone().requires_grad_()
    down.main_grad = torch.zeros(down.shape)
    out = bridge(X, IDS, WEIGHTS, GATE_UP, down, counts=COUNTS)
    out.sum().backward()
    assert_is_the_layer(out)
    assert down.main_grad.any() and down.grad is None and bridge.notes


def test_the_parts_of_the_bridge():
    bridge, scales = Bridge("cpu"), torch.arange(20, dtype=torch.uint8).view(5, 4)
    assert torch.equal(unpack_scales(pack_scales(scales)), scales)
    metadata = bridge.metadata(IDS, WEIGHTS, COUNTS, 128, 32, scales=pack_scales(scales), fp8=False)
    fields = "offsets ends gather scatter reverse token_offsets source slot_to_row scores scales pre post"
    assert all(torch.is_tensor(getattr(metadata, name)) for name in fields.split())
    fp8 = Bridge("cpu", block=128).metadata(IDS, WEIGHTS, COUNTS, 128, 128, fp8=True)
    assert (fp8.pre_scales.shape, fp8.post_scales.shape) == ((384, 8), (3, 1, 512))
    assert isinstance(metadata, Metadata) and metadata.offsets.tolist() == [0, 3, 5, 7]
    assert bridge.gated(X, IDS, WEIGHTS, GATE_UP, COUNTS, scales=None).post.shape == (7, 32)
    out, ones = torch.zeros(3, 128, 32), torch.ones(7, 128, dtype=torch.bfloat16)
    bridge.accumulate(ones, ones[:, :32].contiguous(), torch.tensor([3, 5, 7], dtype=torch.int32), out)
    assert out[:, 0, 0].tolist() == COUNTS


def test_redundant_experts(group):
    parts = {"gate_proj": GATE_UP[:, :32], "up_proj": GATE_UP[:, 32:], "down_proj": DOWN}
    tensors = {f"mlp.experts.{e}.{name}.weight": part[e].clone() for name, part in parts.items() for e in range(3)}
    save_file(tensors, "model.safetensors")
    moe = RedundantExperts(group, GEOMETRY, CPU, slots=1, padding=16)
    layer = moe.load(*read_experts("model.safetensors", "mlp.experts", GEOMETRY, range(3)))
    assert_is_the_layer(moe.forward(layer, X, IDS, WEIGHTS))
    assert len(moe.weight_rows(layer)) == 4
    for method in ("grad_rows", "dispatch", "prefetch", "compute", "combine", "update_weights", "rebalance", "close"):
        assert callable(getattr(moe, method))
    with pytest.raises((ValueError, NotImplementedError)):
        moe.load(GATE_UP, DOWN, activation="gelu")


def test_the_cleanup_registry():
    destroyed = []
    first, second = (lifetime.own(name.upper, destroyed.append) for name in "ab")
    first.release()
    first.release()
    assert second.value == "B"
    lifetime.run_cleanups()
    assert destroyed == ["A", "B"]
