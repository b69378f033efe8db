"""What no gate asks of `deepep-bridge`, and FP8 rows from DeepEP's dispatch. DeepEP is its imitation."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from imitated_layer import Layer, Strict, imitated

from epgate.subjects import lifetime
from epgate.subjects.adapters.deepep.link import Link
from epgate.subjects.bridge import Bridge, pack_scales
from epgate.subjects.bridge.deepep import DeepEPBridge
from epgate.subjects.bridge.scales import scaled_rows
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(hidden=128, experts=8, top_k=3, intermediate=16, max_tokens=9)


def inputs(rank):
    """This rank's x, ids and weights, and every expert's weights."""
    torch.manual_seed(0)
    stacks = torch.randn(8, 32, 128).div(11).bfloat16(), torch.randn(8, 128, 16).div(4).bfloat16()
    torch.manual_seed(1 + rank)
    return torch.randn(9, 128).bfloat16(), torch.randint(-1, 8, (9, 3)), torch.rand(9, 3), *stacks


def own(rank, *stacks):
    return [stack.chunk(dist.get_world_size())[rank].clone() for stack in stacks]


def step(layer, rank):
    x, ids, weights, *stacks = inputs(rank)
    leaves = [tensor.requires_grad_() for tensor in (x, weights, *own(rank, *stacks))]
    out = layer(x, ids, weights, *leaves[2:])
    return [out, *torch.autograd.grad(out, leaves, x.detach().flip(1))]


def transport_of(layer):
    return layer.receipt_notes()[0]


def check_the_transport_changes_no_bit(rank):
    deepep, plain = Layer(None, GEOMETRY, "cpu"), DeepEPBridge(None, GEOMETRY, "cpu")
    assert "Buffer" in transport_of(deepep) and "all-to-all, not DeepEP (DeepEP runs only" in transport_of(plain)
    got = step(deepep, rank)
    assert all(map(torch.equal, got, step(plain, rank)))
    assert torch.equal(got[0], Bridge("cpu")(*inputs(rank)))


def check_one_rank_without_deepep_decides_for_all(rank):
    with mock.patch.object(imitated.Canonical, "unavailable", return_value="it is absent" if rank == 1 else None):
        assert "all-to-all" in transport_of(Layer(None, GEOMETRY, "cpu"))
        with pytest.raises(ValueError, match="runs only on DeepEP, but it is absent"):
            Strict(None, GEOMETRY, "cpu")


def check_a_geometry_that_it_cannot_take(rank):
    assert "all-to-all, not DeepEP" in transport_of(Layer(None, replace(GEOMETRY, hidden=24), "cpu"))
    with pytest.raises(NotImplementedError, match="swiglu in bf16 with biases"):
        Layer(None, replace(GEOMETRY, bias=True), "cpu")


def check_one_ranks_bad_main_grad_is_refused_by_all(rank):
    layer, (*routes, w_gate_up, w_down) = Layer(None, GEOMETRY, "cpu"), inputs(rank)
    stacks = own(rank, w_gate_up, w_down)
    stacks[1].main_grad = torch.zeros(stacks[1].mT.shape if rank == 1 else stacks[1].shape)
    with pytest.raises(ValueError, match=r"w_down\.main_grad has shape"):
        layer(*routes, *stacks)
    step(layer, rank)


def check_fp8_rows_go_from_the_dispatch_into_the_bridge(rank):
    x, ids, weights, *stacks = inputs(rank)
    codes, scales = x.to(torch.float8_e4m3fn), torch.randint(120, 130, (9, 4), dtype=torch.uint8)
    link, bridge, stacks = Link(imitated.imitation, dist.group.WORLD), Bridge("cpu"), own(rank, *stacks)
    fp8 = link.dispatch(codes, ids, 8, weights, pack_scales(scales))
    bf16 = link.dispatch(scaled_rows(codes, scales), ids, 8, weights)
    got, want = (bridge(a.rows, a.local_ids, a.weights, *stacks, a.counts, a.scales) for a in (fp8, bf16))
    assert torch.equal(got, want) and got.any()


def run_rank(rank, folder):
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check(rank)
    lifetime.run_cleanups()
