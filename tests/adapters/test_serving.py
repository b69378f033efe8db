"""What the adapters of vLLM, DeepGEMM and Liger decide without their libraries."""

import pytest

from epgate.harness.provenance.spec import load, parse
from epgate.subjects.protocols import Activation, Geometry

SUBJECTS = ["vllm", "vllm-router", "vllm-mxfp4", "vllm-modular", "deepgemm", "liger"]


@pytest.mark.parametrize("subject", SUBJECTS)
def test_no_interpreter_can_stand_in_on_the_cpu(subject):
    assert load(parse(subject)).limits["devices"] == ("cuda",)


def test_under_tritons_interpreter_nothing_is_measured_on_cuda(measure, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (receipt,) = measure(3, subject=["liger"], device=["cuda"], gate=["forward"], routing=["balanced"])
    (result,) = receipt.results
    assert result.outcome == "not_measured"
    assert "TRITON_INTERPRET is set" in result.reason


@pytest.mark.parametrize("subject", ["vllm", "vllm-mxfp4"])
def test_a_limit_that_the_kernel_would_ignore_is_refused(subject):
    geometry = Geometry(128, 4, 2, 128, 4, Activation("swiglu-oai", limit=1.5, alpha=1.702))
    assert "limit of 7" in load(parse(subject)).unavailable("cuda", 1, geometry)
    with pytest.raises(NotImplementedError):
        load(parse(subject))(geometry, "cpu")
