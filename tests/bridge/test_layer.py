"""The bridge as a trainer uses it. The gates judge its values; these are the promises that they do not reach."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from epgate.gates.core.snapshot import raw
from epgate.subjects.bridge import Bridge


def results(call, x, ids, scores, w_gate_up, w_down, grad):
    out = call(x, ids, scores, w_gate_up, w_down)
    return [out, *torch.autograd.grad(out, (x, scores, w_gate_up, w_down), grad)]


def same(these, those):
    return all(a.dtype == b.dtype and torch.equal(raw(a), raw(b)) for a, b in zip(these, those, strict=True))


@pytest.mark.parametrize(
    "options", [{"native": False}, {"block": 128}, {"carrier": True}, {"block": 5, "native": False}]
)
@pytest.mark.parametrize("sizes", [(9, 24, 8), (0, 8, 8), (70, 7, 3), (1, 1, 1)])
def test_no_option_changes_a_bit(layer_inputs, options, sizes):
    inputs = layer_inputs(*sizes)
    assert same(results(Bridge("cpu", **options), *inputs), results(Bridge("cpu"), *inputs))


def test_strides_counts_autocast_and_checkpointing_change_no_bit(layer_inputs):
    inputs, bridge = layer_inputs(), Bridge("cpu")
    want = results(bridge, *inputs)
    assert f"prepared launch: {bridge.backend.native}" in bridge.notes
    assert same(results(bridge, *(tensor.mT.contiguous().mT for tensor in inputs)), want)
    assert "router scores: carrier" in bridge.notes
    counts = torch.bincount(inputs[1].flatten() + 1, minlength=5)[1:].tolist()
    assert same(results(lambda x, ids, *rest: bridge(x, ids.int(), *rest, counts), *inputs), want)
    assert same(results(lambda *given: checkpoint(bridge, *given, use_reentrant=False), *inputs), want)
    with torch.autocast("cpu"):
        assert same(results(Bridge("cpu", native=False), *inputs), want)
    with torch.inference_mode():
        assert torch.equal(bridge(*inputs[:5]), want[0])


def test_nan_in_row_0_stays_out_of_other_experts_padding(layer_inputs):
    x, ids, scores, w_gate_up, w_down, grad = layer_inputs()
    ids[0] = -1
    x.data[0] = grad[0] = float("nan")
    assert all(t.isfinite().all() for t in results(Bridge("cpu", block=128), x, ids, scores, w_gate_up, w_down, grad))


@pytest.mark.parametrize("wgrad", ["beta", "add"])
def test_main_grad_is_read_at_backward_and_may_have_any_storage(layer_inputs, wgrad):
    *inputs, grad = layer_inputs()
    w_gate_up, w_down = inputs[3:]
    want = results(Bridge("cpu"), *inputs, grad)
    w_down.main_grad = stale = torch.zeros(w_down.shape)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        out = Bridge("cpu", wgrad=wgrad)(*inputs)
    w_down.main_grad = torch.zeros(w_down.mT.shape).mT
    out.backward(grad)
    assert w_down.grad is None and not stale.any()
    assert torch.equal(w_gate_up.grad, want[3])
    torch.testing.assert_close(w_down.main_grad.bfloat16(), want[4], rtol=2**-7, atol=0)


@pytest.mark.parametrize("which", [3, 4])
@pytest.mark.parametrize(
    "spoil",
    [lambda t: t.view(t.mT.shape), torch.flatten, torch.Tensor.bfloat16, lambda t: t[:1].expand_as(t)],
    ids=["transposed", "flat", "bf16", "overlapping"],
)
@pytest.mark.parametrize("late", [False, True], ids=["before forward", "before backward"])
def test_a_bad_main_grad_is_refused_before_either_is_written(layer_inputs, which, spoil, late):
    *inputs, grad = layer_inputs()
    for weight in inputs[3:]:
        weight.main_grad = torch.ones(weight.shape)
    out = Bridge("cpu")(*inputs)
    inputs[which].main_grad = spoil(inputs[which].main_grad)
    with pytest.raises((ValueError, TypeError), match=r"w_\w+\.main_grad"):
        out.backward(grad) if late else Bridge("cpu")(*inputs)
    assert all((weight.main_grad == 1).all() for weight in inputs[3:])


def test_a_frozen_weight_keeps_its_main_grad(layer_inputs):
    *inputs, grad = layer_inputs()
    inputs[4].requires_grad_(False).main_grad = torch.zeros(inputs[4].shape)
    Bridge("cpu")(*inputs).backward(grad)
    assert inputs[0].grad.any() and not inputs[4].main_grad.any()


def test_the_bridge_keeps_no_tensor(layer_inputs):
    inputs, bridge = layer_inputs(), Bridge("cpu")
    watched = [weakref.ref(tensor) for tensor in inputs]
    results(bridge, *inputs)
    del inputs
    gc.collect()
    assert not any(ref() is not None for ref in watched)


@pytest.mark.parametrize("options", [{"block": 0}, {"block": "128"}, {"wgrad": "tma"}, {"native": "no"}])
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Bridge("cpu", **options)


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("x", lambda t: t[1:], "x has shape"),
        ("x", torch.Tensor.float, "x is torch.float32"),
        ("x", lambda t: None, "x is NoneType"),
        ("x", torch.Tensor.to_sparse, "x is sparse"),
        ("x", lambda t: t.to("meta"), "x is on meta"),
        ("ids", torch.Tensor.numpy, "ids is ndarray"),
        ("ids", torch.flatten, "ids has shape"),
        ("scores", lambda t: t[:, 1:], "scores has shape"),
        ("w_gate_up", lambda t: t[0], "w_gate_up has shape"),
        ("w_gate_up", lambda t: t[:, 1:], "required a non-empty"),
        ("w_gate_up", lambda t: t[:, :0], "required a non-empty"),
        ("counts", lambda counts: [*counts, 0], "5 counts for 4 experts"),
        ("counts", lambda counts: [0] * 4, "do not match"),
        ("scales", lambda t: t.view(torch.float32), "scales is torch.float32"),
        ("scales", lambda t: t[1:], "scales has shape"),
    ],
)
def test_a_launch_that_runs_ahead_of_its_checks_still_names_the_cause(layer_inputs, name, spoil, message, native):
    given = dict(zip(("x", "ids", "scores", "w_gate_up"), layer_inputs(hidden=128), strict=False))
    given["counts"] = torch.bincount(given["ids"].flatten() + 1, minlength=5)[1:].tolist()
    given["scales"] = torch.ones(9, 1, dtype=torch.int32)
    with pytest.raises((ValueError, TypeError), match=message):
        Bridge("cpu", native=native).gated(**given | {name: spoil(given[name])})


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float8_e8m0fnu])
def test_the_prepared_launch_takes_scales_in_each_packed_form(layer_inputs, dtype):
    inputs, words = layer_inputs(hidden=128)[:4], torch.randint(-(2**31), 2**31, (9, 1), dtype=torch.int32)
    bridge = Bridge("cpu")
    got = bridge.gated(*inputs, scales=words.view(dtype))
    assert torch.equal(got.scales, Bridge("cpu", native=False).gated(*inputs, scales=words).scales)
    assert f"prepared launch: {bridge.backend.native}" in bridge.notes
