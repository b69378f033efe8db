"""A batch of any kind that is written out and read in is the same input, and stays a fair one when it is cut down."""

from dataclasses import replace

import pytest
import torch

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.driver import batch_of
from epgate.gates.inputs import saved
from epgate.gates.inputs.own_checks import OWN_CHECKS
from epgate.gates.round_trip import round_trip
from epgate.gates.router.recipes import FAMILIES
from epgate.harness.errors import UsageError
from epgate.harness.run.saved_case import Header, read_case, write_case
from epgate.harness.run.shrink import describing
from epgate.subjects.faults import combine_memory, experts
from epgate.subjects.faults.blocks import PlainBlock
from epgate.subjects.faults.combines import Combine
from epgate.subjects.faults.experts_sound import LoopInBF16, LoopOnRanks
from epgate.subjects.faults.forms_sound import AnyFormInBF16
from epgate.subjects.faults.quantised_sound import AnyFormat
from epgate.subjects.faults.routers import PlainRouter
from epgate.subjects.faults.wgrad import WgradLoop
from epgate.subjects.protocols import Activation, Geometry
from epgate.subjects.redundant.subject import RedundantExperts

SMALL = Geometry(hidden=48, experts=16, top_k=4, intermediate=24, max_tokens=20)
OPENAI = {"activation": Activation("swiglu-oai", limit=7.0, alpha=1.702), "bias": True}
V3 = {"router": FAMILIES["deepseek-v3"].router, "shared_intermediate": 8, "shared_gate": True}
BATCHES = [
    *((LoopInBF16, {}, values) for values in ("exact", "ordinary", "all bits", "NaN tokens", "NaN experts")),
    (AnyFormInBF16, OPENAI, "exact"),
    (AnyFormInBF16, {"activation": Activation("situ", beta=4.0, linear_beta=25.0)}, "exact"),
    *((AnyFormat, {"format": name, "hidden": 64, "intermediate": 32}, "exact") for name in ("fp8-block", "nvfp4")),
    (AnyFormat, {"format": "nvfp4", "hidden": 64, "intermediate": 32}, "every code"),
    (LoopOnRanks, {}, "exact"),
    (RedundantExperts, {}, "exact"),
    (RedundantExperts, {}, "noise"),
    (Combine, {}, "exact"),
    *((WgradLoop, {}, values) for values in ("exact", "ordinary", "large values")),
    *((PlainRouter, V3, values) for values in ("ordinary", "logits far below zero")),
    (PlainBlock, V3, "revealing"),
    (PlainBlock, {**OPENAI, "router": FAMILIES["gpt-oss"].router}, "exact"),
]


@pytest.fixture
def written(context_of):
    def write(subject, form, values):
        params = {"values": values, "wants": values not in ("noise", "logits far below zero")}
        context = context_of(subject, Case("", replace(SMALL, **form), RoutingSample("balanced"), params))
        batch = batch_of(context.spec)
        case = replace(context.case, params=params | saved.params_of(batch))
        about = {
            "subject": "",
            "options": {},
            "device": "cpu",
            "world": 1,
            "on_ranks": False,
            "gate": "g",
            "reason": "",
        }
        header = Header(kind=context.declared.kind, seed=0, case=case, **about)
        return context, batch, header, saved.write_out(batch, case.geometry)

    return write


@pytest.fixture
def replayed(context_of, tmp_path):
    def run(subject, header, tensors):
        path = write_case(tmp_path, header, tensors)
        saved.run(context := context_of(subject, read_case(path)[0].reading(path)))
        assert context.check.elements and not context.check.findings
        return context.check

    return run


@pytest.mark.parametrize(("subject", "form", "values"), BATCHES)
def test_it_gives_the_same_results_and_any_part_of_it_passes(written, replayed, subject, form, values):
    context, batch, header, tensors = written(subject, form, values)
    round_trip(context, batch)
    again = replayed(subject, header, tensors)
    assert (again.digest, again.comparisons) == (context.check.digest, context.check.comparisons)
    cut = {name: tensor[3::5].clone() if name in saved.BY_TOKEN else tensor for name, tensor in tensors.items()}
    if "expert_ids" in cut:
        cut["expert_ids"][:, 1] = -1
    replayed(subject, header, cut)


def test_large_stacks_hold_only_the_experts_that_are_used(written, replayed, monkeypatch, tmp_path):
    monkeypatch.setattr(saved, "_WHOLE_STACKS", 0)
    _, batch, header, tensors = written(AnyFormInBF16, {**OPENAI, "max_tokens": 1}, "exact")
    used = {f"w_down.{expert}" for expert in batch.routes.ids[0]}
    assert {name for name in tensors if name.startswith("w_down")} == used
    assert saved.written_bytes(batch, header.case.geometry) == sum(tensor.nbytes for tensor in tensors.values())
    replayed(AnyFormInBF16, header, tensors)
    for spoilt in (
        {name: one for name, one in tensors.items() if name != min(used)},
        tensors | {min(used): torch.ones(1)},
    ):
        with pytest.raises(UsageError, match=f"damaged: {min(used)}"):
            read_case(write_case(tmp_path, header, spoilt))


@pytest.mark.parametrize(
    ("sound", "fault", "gate", "label"),
    [
        (LoopInBF16, experts.GeluForSilu, "activation", "every gate value"),
        (LoopInBF16, experts.ActivationTruncated, "arithmetic", "one rounding, to nearest"),
        (LoopInBF16, experts.SplitKInBF16, "arithmetic", "long GEMM sums that cancel"),
        (LoopInBF16, experts.SplitKInArrivalOrder, "rerun", "5 times"),
        (LoopInBF16, experts.WeightStridesIgnored, "right-or-refused", "w_down stored with its last two axes"),
        (Combine, combine_memory.StridesIgnored, "right-or-refused", "rows as a slice"),
    ],
)
def test_a_gates_own_check_tells_sound_from_faulty_on_part_of_a_file(context_of, tmp_path, sound, fault, gate, label):
    module, declared = OWN_CHECKS[gate], context_of(sound).declared
    case = next(one for one in module.cases(CaseBuilder(SMALL, 1, "cpu", declared, "balanced")) if label in one.label)
    batch = next(module.batches(context_of(sound, case).spec))
    about = {"subject": "", "options": {}, "device": "cpu", "world": 1, "on_ranks": False, "reason": "", "seed": 0}
    case = replace(case, params=case.params | {"checked_by": gate})
    header = describing(Header(kind=declared.kind, gate=gate, case=case, **about), batch)
    tensors = saved.write_out(batch, case.geometry)
    cut = {name: tensor[1::2].clone() if name in saved.BY_TOKEN else tensor for name, tensor in tensors.items()}
    path = write_case(tmp_path, header, cut)
    for subject in (sound, fault):
        saved.run(context := context_of(subject, read_case(path)[0].reading(path), seed=1))
        assert context.check.elements and bool(context.check.findings) == (subject is fault)
    unknown = replace(header.case, params=header.case.params | {"checked_by": "os"})
    with pytest.raises(UsageError, match="damaged: checked_by"):
        read_case(write_case(tmp_path, header.model_copy(update={"case": unknown}), cut))
