"""What the gates cannot ask of any subject, but this adapter promises. It runs on two ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.utils.checkpoint import checkpoint

from epgate.gates import tolerance
from epgate.gates.core.case import Case, RoutingSample
from epgate.gates.core.check import raw
from epgate.gates.core.context import RankContext
from epgate.oracles.layer import moe_layer
from epgate.subjects import lifetime
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import REFUSALS, Geometry
from epgate.subjects.redundant.checkpoint import read_experts
from epgate.subjects.redundant.subject import RedundantExperts

GEOMETRY = Geometry(hidden=16, experts=8, top_k=2, intermediate=8, max_tokens=6)
torch.manual_seed(0)
GATE_UP, DOWN = (torch.randn(8, 16, 16) / 4).bfloat16(), (torch.randn(8, 16, 8) / 3).bfloat16()
X, GRAD = torch.randn(2, 12, 16).bfloat16()
IDS, WEIGHTS = torch.arange(24).view(12, 2) % 4, torch.rand(12, 2)  # rank 1 must borrow two of rank 0's experts


def own(tensor):
    return tensor.chunk(2)[dist.get_rank()].clone()


def opened(trainable=False, **options):
    subject = RedundantExperts(None, GEOMETRY, "cpu", **options)
    return subject, subject.load(*(own(w).requires_grad_(trainable) for w in (GATE_UP, DOWN)))


def inputs():
    return own(X), own(IDS), own(WEIGHTS)


def exact():
    return moe_layer(X, IDS, WEIGHTS, lambda expert: (GATE_UP[expert], DOWN[expert]), GRAD)[0]


def assert_right(out):
    torch.testing.assert_close(out.double(), own(exact().out), rtol=0, atol=0.02)


def a_checkpoint_runs_through_the_layer(folder):
    rank = dist.get_rank()
    parts = {"gate_proj": GATE_UP[:, :8], "up_proj": GATE_UP[:, 8:], "down_proj": DOWN}
    file = folder / f"{rank}.safetensors"
    save_file({f"e.{e}.{name}.weight": part[e].clone() for name, part in parts.items() for e in range(8)}, file)
    subject = RedundantExperts(None, GEOMETRY, "cpu")
    layer = subject.load(*read_experts(file, "e", GEOMETRY, range(4 * rank, 4 * rank + 4)))
    assert_right(subject.forward(layer, *inputs()))


def one_ranks_refusal_reaches_both(_):
    subject, layer = opened()
    x, ids, weights = inputs()
    odd = dist.get_rank() == 1
    with pytest.raises(REFUSALS, match="expert bias"):
        subject.load(own(GATE_UP), own(DOWN), bias=odd)
    with pytest.raises(REFUSALS, match="trainable"):
        subject.load(own(GATE_UP).requires_grad_(odd), own(DOWN))
    with pytest.raises(REFUSALS, match="expert_ids has 8"):
        subject.dispatch(layer, x, ids + 8 * odd, weights)
    rows, _, _, handle = subject.dispatch(layer, x, ids, weights)
    with pytest.raises(ValueError, match="call prefetch first"):
        subject.compute(rows, handle)
    subject.prefetch(handle)
    with pytest.raises(REFUSALS, match="rows has shape"):
        subject.combine(rows[odd:], handle)
    assert_right(subject.combine(subject.compute(rows, handle), handle))
    with pytest.raises(ValueError, match="combined already"):
        subject.combine(rows, handle)


def updates_and_rebalancing_are_refused(_):
    subject, layer = opened()
    rows, _, _, handle = subject.dispatch(layer, *inputs())
    layer.w_down[0, 0, 0] += dist.get_rank()
    with pytest.raises(REFUSALS, match="changed in place after dispatch"):
        subject.combine(rows, handle)
    with pytest.raises(REFUSALS, match="down weights changed after load"):
        subject.dispatch(layer, *inputs())
    with pytest.raises(NotImplementedError, match="online weight updates"):
        subject.update_weights(layer, GATE_UP, DOWN)
    with pytest.raises(NotImplementedError, match="EPLB"):
        subject.rebalance()
    assert_right(subject.forward(subject.load(own(GATE_UP), own(DOWN)), *inputs()))


def a_second_batch_waits_until_the_first_is_dropped(_):
    subject, layer = opened()
    first = subject.dispatch(layer, *inputs())
    with pytest.raises(NotImplementedError, match="second batch in flight"):
        subject.dispatch(layer, *inputs())
    del first
    assert_right(subject.forward(layer, *inputs()))


def gradients_come_home_from_experts_without_a_slot(_):
    subject, layer = opened(trainable=True, slots=1)
    outs = [subject.forward(layer, *inputs()) for _ in range(2)]
    assert dist.get_rank() == 0 or any(subject.weight_rows(layer)[:4])
    torch.autograd.backward(outs, [own(GRAD)] * 2)
    for expert in range(4) if dist.get_rank() == 0 else ():
        gate, up, down = subject.grad_rows(layer)[expert]
        torch.testing.assert_close(torch.cat([gate, up]).double(), 2 * exact().d_gate_up[expert], rtol=0, atol=0.05)
        torch.testing.assert_close(down.double(), 2 * exact().d_down[expert], rtol=0, atol=0.05)


def torch_checkpointing_and_autocast_change_no_byte(_):
    def step(run):
        subject, layer = opened(trainable=True)
        x, ids, weights = inputs()
        out = run(subject.forward, layer, x.requires_grad_(), ids, weights.requires_grad_())
        out.backward(own(GRAD))
        return [out, x.grad, weights.grad, *subject.grad_rows(layer)[4 * dist.get_rank()]]

    plain = step(lambda forward, *arguments: forward(*arguments))
    for run in (
        partial(checkpoint, use_reentrant=False),
        partial(checkpoint, use_reentrant=True),
        lambda forward, *arguments: torch.autocast("cpu")(forward)(*arguments),
    ):
        assert all(torch.equal(raw(got), raw(want)) for got, want in zip(step(run), plain, strict=True))


def the_tolerance_tests_find_nothing(_):
    context = RankContext(
        Case("", GEOMETRY, RoutingSample("hot-expert"), {"gradients": True}),
        *(3, dist.get_rank(), 2, torch.device("cpu"), dist.group.WORLD),
        *(Declaration(kind="redundant"), RedundantExperts, {}, lambda: None),
    )
    tolerance.run(context)
    assert context.check.comparisons == {"tolerance"} and "allclose" not in context.notes


def serving_under_inference_mode(_):
    with torch.inference_mode():
        subject, layer = opened()
        assert_right(subject.forward(layer, *inputs()))


def a_reset_ends_the_instance(_):
    subject, layer = opened()
    lifetime.run_cleanups()
    with pytest.raises(RuntimeError, match="destroyed"):
        subject.forward(layer, *inputs())


CHECKS = [
    a_checkpoint_runs_through_the_layer,
    one_ranks_refusal_reaches_both,
    updates_and_rebalancing_are_refused,
    a_second_batch_waits_until_the_first_is_dropped,
    gradients_come_home_from_experts_without_a_slot,
    torch_checkpointing_and_autocast_change_no_byte,
    the_tolerance_tests_find_nothing,
    serving_under_inference_mode,
    a_reset_ends_the_instance,
]


def run_rank(rank, folder):
    for check in CHECKS:
        check(folder)
