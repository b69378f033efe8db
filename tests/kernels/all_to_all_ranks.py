"""What four ranks do for test_all_to_all.py."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch._dynamo  # checkpoint imports it: once here, not once a rank
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from epgate.gates.core.check import raw
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.kernels.delivery import DeliveryError
from epgate.subjects.protocols import Geometry
from epgate.subjects.transports.all_to_all import AllToAll
from epgate.subjects.transports.peers import PeerRefusal

WORLD = 4
GEOMETRY = Geometry(hidden=7, experts=12, top_k=3, intermediate=4, max_tokens=6)


def inputs(tokens=5, experts=12):
    """Ids repeat, and some are -1."""
    x, weights = torch.randn(tokens, 7).bfloat16().requires_grad_(), torch.rand(tokens, 3, requires_grad=True)
    return x, torch.randint(-1, experts, (tokens, 3)), weights


def expert(rows, ids):
    return rows * (ids[:, None] + 2).bfloat16()


def layer(transport, x, ids, weights):
    rows, row_experts, handle = transport.dispatch(x, ids, weights)
    return transport.combine(expert(rows, row_experts), handle)


def require_right(out, x, ids, weights):
    """The bytes of one process that does it all, forward and backward."""
    copies = x.detach().repeat_interleave(3, dim=0).requires_grad_()
    local = weights.detach().requires_grad_()
    index = torch.arange(ids.numel()).view(-1, 3).masked_fill(ids < 0, -1)
    want, grad = canonical_combine_v1(expert(copies, ids.flatten()), index, local), torch.randn_like(x)
    want.backward(grad)
    out.backward(grad)
    assert torch.equal(raw(out), raw(want))
    if weights.requires_grad:
        assert torch.equal(raw(weights.grad), raw(local.grad))
    if x.requires_grad:
        assert torch.equal(raw(x.grad), raw(sum(copies.grad.view(-1, 3, 7).float().unbind(1)).bfloat16()))


def round_trip(transport, given=None):
    given = given or inputs()
    require_right(layer(transport, *given), *given)


def sub_groups(transport, rank):
    for members in ([0], [1, 3], [0, 2, 3], [0, 1, 2, 3]):
        group = dist.new_group(members)
        if rank in members:
            round_trip(AllToAll(group, GEOMETRY, "cpu"), inputs(tokens=rank))
        else:
            with pytest.raises(ValueError, match="not a member"):
                AllToAll(group, GEOMETRY, "cpu")


def frozen_inputs(transport, rank):
    x, ids, weights = inputs()
    round_trip(transport, (x.detach(), ids, weights))
    round_trip(transport, (x, ids, weights.detach()))
    x, ids, weights = inputs(tokens=rank)
    round_trip(transport, (x, ids, weights) if rank else (x.detach(), ids, weights.detach()))


def starved_rank_without_history(transport, rank):
    x, ids, weights = inputs(experts=9)
    rows, row_experts, handle = transport.dispatch(x, ids, weights)
    outputs = expert(rows, row_experts) if len(rows) else rows.new_empty(0, 7)
    require_right(transport.combine(outputs, handle), x, ids, weights)


def refilled_and_in_flight(transport, rank):
    batches, flights = [inputs(), inputs()], []
    buffers = [torch.empty_like(tensor.T.contiguous()).T for tensor in batches[0]]
    for batch in batches:
        rows, row_experts, handle = transport.dispatch(*map(torch.Tensor.copy_, buffers, batch))
        flights.append((rows.mul_((row_experts[:, None] + 2).bfloat16()), handle))
        row_experts.zero_()
        buffers = [buffer.detach().zero_() for buffer in buffers]
    for flight, batch in zip(flights[::-1], batches[::-1], strict=True):
        require_right(transport.combine(*flight), *batch)


def checkpointed(transport, rank):
    for reentrant in (False, True):
        given = inputs(tokens=rank, experts=9)
        require_right(checkpoint(partial(layer, transport), *given, use_reentrant=reentrant), *given)


def refused(rank, culprit, message, call, good, bad, error=(ValueError, TypeError)):
    with pytest.raises(error if rank == culprit else PeerRefusal, match=message):
        call(*(bad if rank == culprit else good))


def bad_dispatch(transport, rank):
    x, ids, weights = good = inputs()
    for number, (message, *bad) in enumerate([
        ("x is torch.float32", x.float(), ids, weights),
        ("x has shape", x.T, ids, weights),
        ("expert_ids is NoneType", x, None, weights),
        ("expert_ids has 12", x, torch.full_like(ids, 12), weights),
        ("expert_ids has -2", x, torch.full_like(ids, -2), weights),
        ("weights has shape", x, ids, weights[1:]),
        ("max_tokens=6", *inputs(tokens=7)),
    ]):  # fmt: skip
        refused(rank, number % WORLD, message, transport.dispatch, good, bad)
    round_trip(transport)


def bad_combine(transport, rank):
    given = inputs()
    rows, _, stale = transport.dispatch(*given)
    _, _, foreign = AllToAll(None, GEOMETRY, "cpu").dispatch(*given)
    rows, row_experts, handle = transport.dispatch(*given)
    for number, (message, *bad) in enumerate([
        ("rows is torch.float32", rows.float(), handle),
        ("rows has shape", rows[1:], handle),
        ("handle is NoneType", rows, None),
        ("another instance", rows, foreign),
        ("is at the combine of dispatch", rows, stale),
    ]):  # fmt: skip
        refused(rank, number % WORLD, message, transport.combine, (rows, handle), bad)
    require_right(transport.combine(expert(rows, row_experts), handle), *given)


def damaged_label(transport, rank):
    rows, _, handle = transport.dispatch(*inputs())
    if rank == 0:
        handle.labels[handle.labels[:, 0] == 2, 3] += 1
    refused(rank, 2, "whose expert is", transport.combine, (rows, handle), (rows, handle), DeliveryError)
    round_trip(transport)


def ranks_disagree(transport, rank):
    other = AllToAll(None, replace(GEOMETRY, experts=24) if rank == 1 else GEOMETRY, "cpu")
    with pytest.raises(PeerRefusal, match="experts=24"):
        other.dispatch(*inputs())
    with pytest.raises(ValueError, match="13 experts"):
        AllToAll(None, replace(GEOMETRY, experts=13), "cpu")
    round_trip(transport)


def destinations_and_extras(transport, rank):
    x, ids, weights = inputs(tokens=rank)
    extras = [x.detach().to(torch.float8_e4m3fn), torch.full((rank,), rank, dtype=torch.int32)]
    sent = transport.mover.dispatch(x, ids, weights, destinations=torch.full_like(ids, (rank + 1) % 4), extras=extras)
    assert torch.equal(sent.extras[0].float(), sent.rows.to(torch.float8_e4m3fn).float())
    assert sent.extras[1].tolist() == [(rank - 1) % 4] * len(sent.rows)
    require_right(transport.mover.combine(expert(sent.rows, sent.row_experts), sent.handle), x, ids, weights)


SCENARIOS = [
    sub_groups, frozen_inputs, starved_rank_without_history, refilled_and_in_flight, checkpointed, bad_dispatch,
    bad_combine, damaged_label, ranks_disagree, destinations_and_extras,
]  # fmt: skip


def run_rank(rank, folder):
    torch.manual_seed(rank)
    for scenario in SCENARIOS:
        scenario(AllToAll(None, GEOMETRY, "cpu"), rank)
