"""Sound experts pass in every form, and the gates stay sharp in each."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

from epgate.subjects.faults import forms, wgrad_overwrite
from epgate.subjects.faults.forms_sound import AnyForm, AnyFormInBF16
from epgate.subjects.faults.hooks import with_gradient
from epgate.subjects.protocols import Activation, Geometry

CLAMPED = Geometry(48, 12, 4, 24, 20, Activation("swiglu-clamp", limit=10.0))


class InFP32(AnyForm):
    dtype = torch.float32


def few_tokens(case):
    return "boundaries" not in case.label


@pytest.mark.parametrize("subject", [AnyFormInBF16, InFP32])
def test_sound_experts_pass(subject, geometry, findings):
    for gate in ("gradients", "arithmetic"):
        assert findings(subject, gate, geometry, only=few_tokens) == {}


def wide(geometry):
    """Sums so long that a bound on ordinary values hides a whole tile."""
    return replace(geometry, hidden=1024, intermediate=384, experts=2, top_k=2, max_tokens=4)


def exact_only(case):
    return case.label in ("draw 0", "every weight")


@pytest.mark.parametrize(("name", "row"), [("w_gate_up", 32), ("w_gate_up", -64), ("w_down", 32)])
def test_one_tile_that_is_left_out_is_seen(name, row, geometry, findings):
    class TileLeftOut(InFP32):
        def read(self, stacks):
            stacks = super().read(stacks)
            stacks[name][-1, row : row + 32, 64:96] = 0
            return stacks

    assert findings(TileLeftOut, "forward", wide(geometry), only=exact_only)


@pytest.mark.parametrize("activation", ["relu2", "swiglu"])
def test_one_weight_that_is_left_out_is_seen_under_many_slots_and_wide_experts(activation, findings):
    latent = Geometry(16, 24, 22, 160, 4, Activation(activation))

    def covering(case):
        return case.label.startswith("every weight")

    assert findings(AnyFormInBF16, "gradients", latent, only=covering) == {}
    for at in [(0, 0, 0), (7, 5, 33), (23, 15, 159)]:

        class WeightLeftOut(InFP32):
            def read(self, stacks, at=at):
                stacks = super().read(stacks)
                stacks["w_down"][at] = 0
                return stacks

        assert findings(WeightLeftOut, "forward", latent, only=covering), at


def test_one_tile_of_a_weight_gradient_is_seen(geometry, findings):
    def without_a_tile(grad):
        grad = grad.clone()
        grad[-1, 32:64, 64:96] = 0
        return grad

    class TileUnwritten(InFP32):
        def read(self, stacks):
            stacks = super().read(stacks)
            return {**stacks, "w_gate_up": with_gradient(stacks["w_gate_up"], without_a_tile)}

    assert findings(InFP32, "gradients", wide(geometry), only=exact_only) == {}
    found = findings(TileUnwritten, "gradients", wide(geometry), only=exact_only)
    assert "the gradient of w_gate_up at expert 1" in found["every weight"]


def test_a_clamp_that_is_dropped_only_at_the_real_width_is_seen(findings):
    class WideKernelForgets(AnyForm):
        def activate(self, gate, up):
            return silu(gate) * up if gate.shape[1] > 256 else super().activate(gate, up)

    assert "few terms, on both sides of every bend" in findings(WideKernelForgets, "forward", wide(CLAMPED))


def test_only_the_small_limit_tells_the_two_clamp_orders_apart(findings):
    geometry = replace(CLAMPED, activation=Activation("swiglu-clamp-after", limit=10.0))
    assert list(findings(forms.ClampedBeforeSilu, "activation", geometry)) == ["geometry.activation.limit = 1.5"]


def test_a_kernel_for_one_limit_may_refuse_another_but_not_ignore_it(findings):
    class BuiltForTen(AnyForm):
        def __init__(self, geometry, device):
            super().__init__(geometry, device)
            self.limit = 10.0

    class SaysSo(BuiltForTen):
        def __init__(self, geometry, device):
            if geometry.activation.limit != 10:
                raise NotImplementedError("the limit is 10")
            super().__init__(geometry, device)

    assert findings(SaysSo, "activation", CLAMPED) == {}
    assert list(findings(BuiltForTen, "activation", CLAMPED)) == ["geometry.activation.limit = 1.5"]


def test_either_slope_is_right_on_the_limit(findings):
    class StrictlyBelow(AnyForm):
        def gate(self, gate):
            return silu(gate.where(gate < self.limit, self.limit).where(~gate.isnan(), gate))

    assert findings(StrictlyBelow, "gradients", CLAMPED, only=lambda case: "activation" in case.label) == {}


def test_a_shard_is_judged_under_every_placement(findings):
    assert findings(AnyForm, "shard") == {}
    assert {"round robin", "shuffled"} <= findings(forms.ShardTakenAsOneBlock, "shard").keys()
    assert "the last shard" in findings(forms.InactiveSlotIndexesTheMap, "shard")


def test_overwriting_names_the_idle_expert(findings):
    assert findings(wgrad_overwrite.WgradWithBeta, "overwrite", routing="empty-experts") == {}
    found = findings(wgrad_overwrite.WgradKeepsIdleExperts, "overwrite", routing="empty-experts")
    assert "(0 rows)" in found["draw 0"]
    assert "must leave zeros" in found["draw 0"]


@pytest.mark.slow
def test_a_layer_on_ranks_passes_with_biases_and_with_weighted_inputs(measure):
    receipts = measure(
        0,
        subject=["epgate.subjects.faults.forms_sound:AnyFormOnRanks"],
        activation=["relu2"],
        world=[2],
        gate=["forward", "arithmetic", "microbatches"],
        routing=["balanced"],
    )
    ran = sorted(str(receipt.setting.geometry.form) for receipt in receipts)
    assert ran == ["relu2 (biases)", "relu2 (weight on the input)"]
