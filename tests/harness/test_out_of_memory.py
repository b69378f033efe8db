"""Memory that runs out, in the subject or in the gate's own work."""

import pytest
import torch

from epgate.gates.core.memory import is_out_of_memory
from epgate.harness.run.request import Request
from epgate.harness.selftest.runner import SelfTest
from epgate.harness.selftest.seeded import SeededSubject

SUBJECTS = """
import torch
from epgate.gates.core.check import Checker
from epgate.subjects.transports.all_to_all import AllToAll

def exhaust(*arguments, **more):
    torch.empty(2**60, dtype=torch.uint8)

class Starved(AllToAll):
    dispatch = exhaust

class StarvesTheGate(AllToAll):
    def dispatch(self, x, expert_ids, weights):
        Checker.bits = exhaust
        return super().dispatch(x, expert_ids, weights)
"""
CASES = ["--world", 1, "--gate", "delivery", "--routing", "balanced", "--shrink", 0]


@pytest.fixture(autouse=True)
def _subjects(project):
    (project.folder / "mine.py").write_text(SUBJECTS)


def test_only_a_lack_of_memory_counts():
    lacks = [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ]
    others = [RuntimeError("CUDA error: an illegal memory access was encountered"), ValueError("out of memory")]
    assert list(filter(is_out_of_memory, lacks + others)) == lacks


def test_in_the_subject_it_fails_and_says_what_else_may_be_the_cause(project):
    code, text = project("run", "--subject", "mine.py:Starved", *CASES)
    ((result,),) = (receipt.results for receipt in project.receipts())
    assert (code, result.verdict) == (1, "failed") and "If another program had taken the memory" in text


def test_in_the_gate_it_is_not_measured_and_no_fault_of_epgate(project):
    code, text = project("run", "--subject", "mine.py:StarvesTheGate", *CASES)
    ((result,),) = (receipt.results for receipt in project.receipts())
    assert (code, result.verdict) == (3, "not_measured") and "too little memory was free on cpu" in text


def test_selftest_does_not_count_it_as_a_catch(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(SeededSubject, "subject", "mine.py:Starved")
    with SelfTest(Request(worlds=[1]), 1, False, True).run([SeededSubject("", "", "", "rerun")]) as coming:
        (found,) = coming
    assert not found.failed and not found.as_required and "can't allocate memory" in found.unmeasured
