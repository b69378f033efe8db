"""Faults that were reported in public kernels fail and their fixes pass. Every part of a form has a seeded fault."""

from dataclasses import replace

import pytest

from epgate.gates.router.recipes import FAMILIES
from epgate.harness.inputs.models import PRESETS
from epgate.harness.provenance.spec import load, parse
from epgate.harness.selftest.seeded import seeded_subjects
from epgate.subjects.faults import block, forms, router
from epgate.subjects.faults.blocks import PlainBlock
from epgate.subjects.faults.forms_sound import AnyForm
from epgate.subjects.faults.routers import PlainRouter
from epgate.subjects.protocols import ACTIVATIONS, SCORINGS
from tests.routing.in_process import failures

SEEDED = {seeded.name: seeded for seeded in seeded_subjects() if seeded.gate and seeded.module in ("block", "router")}


def small(preset):
    geometry = replace(PRESETS[preset].geometry(12), hidden=64, intermediate=16, experts=32, format="bf16")
    return replace(geometry, shared_intermediate=16 * bool(geometry.shared_intermediate))


@pytest.mark.parametrize(
    ("fault", "fix", "preset", "gate"),
    [
        (forms.ClampDropped, AnyForm, "deepseek-v4-flash", "forward"),
        (forms.DownBiasUnweighted, AnyForm, "gpt-oss-20b", "forward"),
        (block.ScaleAppliedTwice, PlainBlock, "deepseek-v3", "choice"),
        (block.BlockBiasInBF16, PlainBlock, "deepseek-v3", "choice"),
        (router.RouterBiasInBF16, PlainRouter, "deepseek-v3", "choice"),
    ],
)
def test_a_reported_fault_fails_in_its_models_form_and_its_fix_passes(fault, fix, preset, gate):
    assert failures(fault, small(preset), gate) and not failures(fix, small(preset), gate)


def test_every_activation_has_a_seeded_fault_of_its_own():
    modules = ("forms", "experts")
    faults = [
        load(parse(one.subject)) for one in seeded_subjects() if one.gate == "activation" and one.module in modules
    ]
    assert {getattr(fault, "activations", ("swiglu",)) for fault in faults} >= {(name,) for name in ACTIVATIONS}


OF_A_SCORING = {
    "softmax": ("SoftmaxAlwaysRenormalised", "olmoe"),
    "topk-softmax": ("SoftmaxOverAllExperts", "gpt-oss"),
    "sigmoid": ("SigmoidOfBiasedLogits", "minimax-m2"),
    "topk-sigmoid": ("ChoosesOnSaturatedSigmoid", "llama-4"),
    "sqrtsoftplus": ("SoftplusWithoutRoot", "deepseek-v4"),
}


@pytest.mark.parametrize("scoring", SCORINGS)
def test_every_scoring_has_a_seeded_fault_of_its_own(scoring):
    name, family = OF_A_SCORING[scoring]
    geometry = replace(small("qwen3-30b"), router=FAMILIES[family].router)
    assert geometry.router.scoring == scoring and failures(getattr(router, name), geometry, SEEDED[name].gate)


def test_every_part_of_a_block_has_a_seeded_fault():
    """`selftest` runs them. A new part of a recipe or a family must be given one here."""
    parts = {
        "renormalise": "BlockSkipsRenormalising",
        "scale": "ScaleAppliedTwice",
        "linear_bias": "LogitBiasDropped",
        "expert_scale": "ExpertScaleDropped",
        "activation": "SharedExpertUnclamped",
        "shared": "SharedExpertDropped",
        "shared_gate": "SharedGateDropped",
        "weight_on_input": "BlockWeighsOutputs",
        "router.bias": "BlockBiasInBF16",
        "bias": "BlockDropsDownBias",
        "scoring": "BlockScoresBySoftmax",
        "top_k": "BlockSortsOnlyIds",
        **dict.fromkeys(("groups", "top_groups", "group_score"), "BlockIgnoresGroups"),
    }
    family = FAMILIES["qwen3"]
    assert parts.keys() == {*vars(family), *vars(family.router), "router.bias"} - {"router"}
    assert set(parts.values()) <= SEEDED.keys()
