import numpy as np
import pytest

from epgate.gates.core.case import Case, RoutingSample
from epgate.harness.ranks import compilers
from epgate.harness.ranks.messages import CaseReport, Interruption, RunCase, decode, encode
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(7168, 384, 8, 2048, 4096)


def test_a_reply_arrives_as_it_was_sent_whatever_its_text():
    raised = Interruption(cause="raised", error="bad \udc80 byte", stage="combine", stack=["caf\udce9.py:1 in f"])
    report = CaseReport(interruption=raised, mismatches=[(0, "combine", "\udc80")], seen=[["file", "\udc80"]])
    assert decode(encode(report)) == report


@pytest.mark.parametrize("line", [b"[]", b"{}", b'{"type": "Path"}', b'{"type": "Exited"}', b"\x80\x04N."])
def test_what_is_no_message_is_refused(line):
    with pytest.raises(ValueError):
        decode(line)


def test_a_production_trace_travels_in_under_a_megabyte():
    ids = np.random.default_rng(0).integers(-1, GEOMETRY.experts, (16 * GEOMETRY.max_tokens, 8)).tolist()
    case = Case("draw 0", GEOMETRY, RoutingSample("trace.npy", 3, ids=ids), {"sharp": True})
    line = encode(RunCase.packed("module", case, 0))
    assert len(line) < 2**20 and decode(line).unpacked() == case


def test_compilers_are_told_from_other_programs():
    assert all(map(compilers.is_compiler, ["nvcc", "cc1plus", "x86_64-linux-gnu-g++-12", "ptxas", "ninja", "ld.lld"]))
    assert not any(map(compilers.is_compiler, ["python3", "sleep", "sccache", "bash", "pt_main_thread"]))
    assert compilers.in_compiler('  File "/lib/triton/compiler/compiler.py", line 1 in compile')
    # `cute.compile`, which MoonEP calls inside a case.
    assert compilers.in_compiler('  File "/lib/python_packages/cutlass/base_dsl/compiler.py", line 1 in _compile')
    assert not compilers.in_compiler('  File "/lib/triton/runtime/jit.py", line 1 in run')
