"""CI has no GPU, so here the gates meet CUDA's rules on where a tensor may be used. No kernel of a GPU runs."""

import importlib
from dataclasses import replace

import pytest
import torch

from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.catalogue import modes
from epgate.harness.inputs.families import DEEPSEEK_V3
from epgate.subjects.faults import blocks, combines, everyday, experts_sound, quantised_sound, routers, wgrad
from epgate.subjects.protocols import Geometry
from tests.gates.pretend_gpu import pretend_gpu

PLAIN = Geometry(hidden=64, experts=16, top_k=4, intermediate=32, max_tokens=12)
ROUTED = replace(PLAIN, experts=32, router=DEEPSEEK_V3)
# They use streams or other ranks, or take long.
LEFT_OUT = ("sequence", "microbatches", "subgroups", "training", "boundaries")


@pytest.mark.parametrize(
    ("subject", "geometry"),
    [
        (everyday.AllAtOnce, PLAIN),
        (combines.TreeSum, PLAIN),
        (experts_sound.LoopInBF16, PLAIN),
        (quantised_sound.BlockFP8, replace(PLAIN, experts=4, top_k=2, format="fp8-block")),
        (wgrad.WgradLoop, PLAIN),
        (routers.LowestIdWins, ROUTED),
        (blocks.BlockScalesItsSum, replace(ROUTED, shared_intermediate=32)),
    ],
)
def test_the_first_case_of_each_gate_keeps_tensors_on_their_device(subject, geometry, context_of):
    declared = context_of(subject).declared.in_format(geometry.format)
    asked = modes(declared.kind, declared.limits.model_dump(), declared.features, "cpu")
    first = {mode.gate.name: mode for mode in reversed(asked) if not (mode.barred_by or mode.gate.name in LEFT_OUT)}
    assert len(first) > 3
    for name, mode in first.items():
        gate = importlib.import_module(f"epgate.gates.{mode.gate.module}")
        case = next(gate.cases(CaseBuilder(geometry, 1, "cpu", declared, mode.routing)))
        with pretend_gpu() as gpu:
            context = replace(context_of(subject, case), device=gpu)
            gate.run(context)
        assert context.check.elements and not context.check.findings, name


@pytest.mark.parametrize(
    "misuse",
    [
        lambda there: there + torch.ones(3),
        lambda there: there[1:].numpy(),
        lambda there: torch.ones(3)[there.long()],
        lambda there: there.index_select(0, torch.arange(2)),
    ],
)
def test_what_cuda_refuses_is_refused(misuse):
    with pretend_gpu() as gpu:
        there = torch.ones(3, device=gpu)
        assert misuse(there.cpu()) is not None
        with pytest.raises((RuntimeError, TypeError), match="on the CPU"):
            misuse(there)
