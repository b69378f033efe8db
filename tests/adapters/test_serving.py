"""What the adapters of vLLM, DeepGEMM and Liger decide without their libraries."""

from unittest.mock import MagicMock, Mock

import pytest
import torch

from epgate.harness.provenance.spec import load, parse
from epgate.subjects.adapters.vllm import library, modular
from epgate.subjects.protocols import Activation, BadOption, Geometry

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


@pytest.fixture
def vllm(monkeypatch):
    """Every module of vLLM in one mock, which takes only "triton", and only at a width that 128 divides."""

    def select(config):
        if config.moe_backend != "triton" or config.hidden_dim % 128:
            raise ValueError("no such kernel")
        return "backend", "experts"

    vllm = MagicMock(FusedMoEConfig=lambda **fields: Mock(**fields))
    vllm.select_unquantized_moe_backend.side_effect = select
    vllm.FusedMoEParallelConfig.make.return_value.ep_size = 2
    for module in (library, modular):
        monkeypatch.setattr(module, "imported", lambda name: vllm)
    monkeypatch.setattr(modular, "_started", vllm.start)
    return vllm


def build_modular(hidden=128, **options):
    group = Mock(size=lambda: 2, rank=lambda: 0)
    return modular.Modular(group, Geometry(hidden, 4, 2, 128, 4), torch.device("cpu"), **options)


def test_a_pair_that_vllm_takes_is_asked_for_once(vllm):
    assert build_modular().experts == "experts"
    assert vllm.select_unquantized_moe_backend.call_count == 1


def test_a_pair_that_vllm_rejects_is_a_bad_option_and_a_size_is_not(vllm):
    with pytest.raises(BadOption, match=r"allgather_reducescatter with experts=cutlass .* bf16: no such kernel"):
        build_modular(experts="cutlass")
    with pytest.raises(ValueError, match="no such kernel") as refusal:
        build_modular(hidden=96)
    assert refusal.type is ValueError
    vllm.start.side_effect = ValueError("Unknown all2all backend: pigeon")
    with pytest.raises(BadOption, match="transport=pigeon"):
        build_modular(transport="pigeon")
