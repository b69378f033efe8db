"""On real tensors every sound program passes, and a fault fails even where the worst-case bound would let it by."""

import pytest
import torch

from epgate.gates.capture import gate
from epgate.gates.inputs import saved
from epgate.harness.run.saved_case import Header, read_case, write_case
from epgate.harness.run.shrink import describing
from epgate.oracles.experts import OUT, ExpertPass
from epgate.subjects.faults import block, router
from epgate.subjects.faults.blocks import PlainBlock
from epgate.subjects.faults.combines import Bf16ByRow, Combine
from epgate.subjects.faults.everyday import AllAtOnce, Dropping
from epgate.subjects.faults.experts_sound import LoopInBF16, LoopOnRanks, MainGradLoop
from epgate.subjects.faults.forms import ClampDropped, DownBiasUnweighted
from epgate.subjects.faults.forms_sound import AnyForm, AnyFormInBF16
from epgate.subjects.faults.fp8 import PackedScales
from epgate.subjects.faults.quantised_sound import AnyFormat
from epgate.subjects.faults.routers import PlainRouter
from epgate.subjects.faults.transports import PaddedAndShuffled, Transport

V3 = {"n_group": 4, "topk_group": 2, "n_shared_experts": 1}
FAMILIES = {
    "qwen3_moe": {},
    "qwen3_5_moe": {"shared_expert_intermediate_size": 24},
    "deepseek_v3": V3,
    "deepseek_v4": {"swiglu_limit": 1.5},
    "gpt_oss": {"swiglu_limit": 2},
    "gemma4": {},
    "nemotron_h": {"mlp_hidden_act": "relu2", "moe_shared_expert_intermediate_size": 24},
    "llama4": {"top_k": 1},
}


@pytest.mark.parametrize("subject", [AnyFormInBF16, PlainBlock, PlainRouter])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_program_that_rounds_every_step_passes(judged, real_run, config, subject, family):
    model = config(family, **FAMILIES[family])
    assert not judged(subject, real_run(model), model=model)


@pytest.mark.parametrize(
    "subject", [MainGradLoop, LoopOnRanks, PaddedAndShuffled, PackedScales, AllAtOnce, Dropping, Bf16ByRow]
)
def test_other_sound_subjects_pass_with_idle_slots_and_nan_padding(judged, real_run, config, subject):
    tensors = real_run(config(hidden=128))
    tensors["expert_ids"][3::4, 1], tensors["x"][7] = -1, float("nan")
    tensors["x"][9:13], tensors["expert_ids"][9:13] = tensors["x"][8], tensors["expert_ids"][8]
    assert not judged(subject, tensors, tokens=[30])


def test_equal_values_whose_errors_all_agree_pass(judged, real_run, config):
    tensors = real_run(config(hidden=256, intermediate=1024, experts=2, top_k=1), tokens=8)
    for name, value in (("x", 0.7), ("w_gate_up", 0.0093), ("w_down", 0.011)):
        tensors[name].fill_(value)
    assert not judged(LoopInBF16, tensors)


class OneTileLeftOut(LoopInBF16):
    def activate(self, gate, up):
        return super().activate(gate, up) * (torch.arange(gate.shape[1]) >= 32)


def test_a_fault_within_the_worst_case_bound_fails(judged, real_run, config):
    tensors = real_run(config(hidden=1024, intermediate=768, experts=2, top_k=2), tokens=8)
    names = "x", "expert_ids", "weights", "w_gate_up", "w_down", "x"
    worst = ExpertPass.of(*(tensors[name] for name in names))
    assert (worst.slack(OUT) > worst.exact(OUT).abs()).float().mean() > 0.95, "it would pass an output of zeros"
    assert not judged(LoopInBF16, tensors)
    assert judged(OneTileLeftOut, tensors).keys() == {"forward", "gradients"}


class SaturatesOutliers(AnyForm):
    activations, features = ("swiglu",), ()

    def experts(self, rows, experts, stacks):
        return super().experts(rows.clamp(-448, 448), experts, stacks)


def test_one_outlier_is_found_at_its_token(judged, real_run):
    tensors = real_run()
    assert not judged(SaturatesOutliers, tensors)
    tensors["x"][17, 40] = 900.0
    assert "the output at token 17," in judged(SaturatesOutliers, tensors)["forward"]


@pytest.mark.parametrize("name", ["x", "weights", "w_gate_up", "w_down", "b_gate_up", "b_down"])
def test_each_gradient_is_judged(judged, real_run, config, name):
    class Wrong(AnyForm):
        def forward(self, x, expert_ids, weights, w_gate_up, w_down, **more):
            given = {"x": x, "weights": weights, "w_gate_up": w_gate_up, "w_down": w_down, **more}
            if given[name].requires_grad:
                given[name].register_hook(lambda grad: grad * 1.25)
            return super().forward(expert_ids=expert_ids, **given)

    model = config("gpt_oss")
    (found,) = judged(Wrong, real_run(model), model=model).items()
    assert found[0] == "gradients" and name in found[1].partition(" at ")[0]


@pytest.mark.parametrize(
    ("subject", "family", "failing"),
    [
        (ClampDropped, "deepseek_v4", "forward"),
        (DownBiasUnweighted, "gpt_oss", "forward"),
        (block.ScaleAppliedTwice, "deepseek_v3", "forward"),
        (block.BlockIgnoresGroups, "deepseek_v3", "forward"),
        (block.SharedGateDropped, "qwen3_5_moe", "forward"),
        (block.LogitBiasDropped, "gpt_oss", "forward"),
        (block.RouterGetsDetachedTokens, "qwen3_5_moe", "gradients"),
        (router.RouterBiasInWeights, "deepseek_v3", "choice"),
        (router.RenormalisingSumDetached, "deepseek_v3", "gradients"),
    ],
)
def test_a_fault_fails(judged, real_run, config, subject, family, failing):
    model = config(family, **FAMILIES[family])
    assert failing in judged(subject, real_run(model), model=model)


def choosing(rank):
    class Block(PlainBlock):
        def route(self, logits, more):
            weights, ids = logits.softmax(dim=1).topk(8)
            kept = [0, 1, 2, rank]
            return ids[:, kept], weights[:, kept] / weights[:, kept].sum(dim=1, keepdim=True)

    return Block


def test_a_block_may_settle_a_tie_either_way_and_is_still_judged(judged, real_run, config):
    model, notes = config(norm_topk_prob=True), []
    tensors = real_run(model, tokens=8)
    # Every token's fourth and fifth experts tie.
    tensors["x"][:, 0], tensors["w_router"][:] = 1.0, 0.0
    tensors["w_router"][:, 0] = torch.tensor([3, 2.5, 2, 1, 1, 0.5, *[0] * 10])
    for rank in (3, 4):
        assert not judged(choosing(rank), tensors, notes, model=model, gates=["forward"]) and not notes
    assert judged(choosing(5), tensors, model=model, gates=["forward"])


def test_a_tie_between_experts_whose_outputs_cannot_be_told_apart_is_no_failure(judged, real_run, config):
    model, notes = config("nemotron_h", 16, 4, 2, 2, mlp_hidden_act="relu2"), []
    assert not judged(PlainBlock, real_run(model, 500, seed=6), notes, model=model, gates=["forward"])
    assert "of 500 tokens are not judged" in notes[0]


@pytest.mark.parametrize(
    ("subject", "format"),
    [*((one, "bf16") for one in (Transport, Combine, LoopOnRanks, PlainRouter, PlainBlock)), (AnyFormat, "nvfp4")],
)
def test_its_saved_case_gives_the_same_results(planned, real_run, config, context_of, tmp_path, subject, format):
    model = config("deepseek_v3", intermediate=32, **V3)
    (plan,) = planned(subject, real_run(model, 12), model=model, formats=[format])
    case = next(mode.cases[0] for mode in reversed(plan.modes) if mode.cases)
    gate.run(first := context_of(subject, case))
    about = {"subject": "", "options": {}, "device": "cpu", "world": 1, "on_ranks": False, "gate": "g", "reason": ""}
    batch, header = gate.batch(first.spec), Header(kind=subject.kind, seed=0, case=case, **about)
    path = write_case(tmp_path, describing(header, batch), saved.write_out(batch, case.geometry))
    saved.run(again := context_of(subject, read_case(path)[0].reading(path)))
    assert (again.check.digest, again.check.elements, again.check.findings) == (
        first.check.digest,
        first.check.elements,
        [],
    )


def test_a_transport_that_spoils_large_values_fails(judged, real_run):
    class ThroughFP16(Transport):
        def dispatch(self, x, expert_ids, weights):
            return super().dispatch(x.clamp(-65504, 65504), expert_ids, weights)

    tensors = real_run()
    assert not judged(ThroughFP16, tensors)
    tensors["x"][9, 2] = 1e5
    assert "token 9" in judged(ThroughFP16, tensors)["delivery"]


def test_a_combine_gets_the_real_outputs_of_the_experts(judged, real_run):
    class Saturates(Combine):
        def combine(self, rows, slot_to_row, weights):
            return super().combine(rows.clamp(-448, 448), slot_to_row, weights)

    tensors = real_run() | {"expert_outputs": torch.ones(48, 4, 96)}
    assert not judged(Saturates, tensors)
    tensors["expert_outputs"][11, 2, 3] = 1e4
    assert "token 11, column 3" in judged(Saturates, tensors)["row-order"]
