"""A failure's saved case is small, and one of the first format still names what to run."""

from dataclasses import replace
from pathlib import Path

import pytest

from epgate.gates.core.catalogue import gate_of
from epgate.harness.run.case_result import CaseResult
from epgate.harness.run.cutter import alike
from epgate.harness.run.saved_case import read_case
from epgate.subjects.declaration import Declaration

RELEASED = sorted((Path(__file__).parents[1] / "released/project/cases").glob("*.safetensors"))


def cases_of(header):
    return header.cases(gate_of(header.gate, header.kind), Declaration(kind=header.kind), "cpu")


@pytest.mark.parametrize(
    ("subject", "gate"), [("combine_memory:OneSlotDropped", "row-order"), ("experts:GateAndUpExchanged", "forward")]
)
def test_a_large_failure_shrinks_to_one_token(measure, tmp_path, subject, gate):
    subject = f"epgate.subjects.faults.{subject}"
    measure(1, subject=[subject], gate=[gate], routing=["skewed"], tokens=[4096], shrink=[120])
    (path,) = (tmp_path / "out/cases").iterdir()
    _, tensors = read_case(path)
    assert len(tensors["x"]) == 1 and path.stat().st_size < 2**22


def test_a_fault_that_only_a_gates_own_check_finds_is_saved_with_its_tensors(measure, tmp_path):
    subject = "epgate.subjects.faults.experts:ActivationTruncated"
    measure(1, subject=[subject], gate=["arithmetic"], shrink=[120])
    (path,) = (tmp_path / "out/cases").iterdir()
    header, tensors = read_case(path)
    assert len(tensors["x"]) == 1 and (tensors["expert_ids"] >= 0).all() and "rounded to nearest" in header.reason


def test_a_wrong_value_is_not_shrunk_into_an_error():
    wrong = CaseResult("failed", "experts, rank 0: the output at token 7, column 0: actual 1", "experts")
    raised = replace(wrong, reason="ranks 0-1 raised in experts: RuntimeError: no elements")
    assert alike(replace(wrong, reason="experts, rank 1: the output at token 0"), wrong) and alike(raised, raised)
    assert not alike(raised, wrong) and not alike(
        replace(wrong, reason="rank 0 raised in experts: KeyError: 1"), raised
    )


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_a_first_format_case_keeps_its_sizes_and_routing_or_becomes_its_whole_gate(path):
    header, _ = read_case(path)
    cases = cases_of(header)
    assert header.format == 1 and cases
    for case in cases:
        if case.label == header.case.label:
            assert len(cases) == 1 and replace(case, params={}) == replace(header.case, params={})


def test_a_label_that_no_gate_has_today_runs_every_case_of_its_gate():
    header, _ = read_case(next(path for path in RELEASED if path.stem == "TransportReshapes"))
    labels = [case.label for case in cases_of(header.model_copy(update={"case": replace(header.case, label="gone")}))]
    assert {"x transposed", "weights transposed"} <= set(labels)


def test_a_case_of_the_second_format_is_run_as_it_was_saved():
    header, _ = read_case(RELEASED[0])
    assert cases_of(header.model_copy(update={"format": 2})) == [header.case]
