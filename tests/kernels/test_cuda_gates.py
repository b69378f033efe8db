"""What the CUDA-only gates and the SGLang subject decide before they reach a GPU."""

import sys

import pytest
import torch

from epgate.gates.common import large_offsets
from epgate.gates.core.case import CaseBuilder
from epgate.gates.core.memory import dirty_free_memory
from epgate.subjects.adapters.sglang import EpGather
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(128, 64, 8, 32, 24)


@pytest.mark.parametrize("limits", [{}, {"widths": (7168,)}, {"max_top_k": 4, "max_experts": 64}])
@pytest.mark.parametrize(
    ("kind", "world"), [("combine", 1), ("experts", 1), ("wgrad", 1), ("transport", 8), ("layer", 8)]
)
def test_each_large_case_has_whole_rows_or_experts_past_its_limit(kind, world, limits):
    builder = CaseBuilder(GEOMETRY, world, "cuda", Declaration(kind=kind, limits=limits), "balanced")
    cases = list(large_offsets.cases(builder))
    assert any("rows past 2^32" in case.label for case in cases)
    for case in cases:
        size, limit, halves = case.geometry, 2 ** (31 if "2^31" in case.label else 32), 1 + (kind != "wgrad")
        assert not builder.declared.limits.excludes(size, world, "cuda")
        if case.label.startswith("weights"):
            assert (size.experts // world - 1) * halves * size.intermediate * size.hidden >= limit
        else:
            width = halves * size.intermediate if case.label.startswith("activations") else size.hidden
            assert (size.max_tokens - 1) * size.top_k * width >= limit, case.label


def test_a_missing_sglang_is_not_measured(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    assert EpGather.unavailable("cuda", 1, GEOMETRY) == "sglang is not installed"


def test_a_broken_sglang_says_why(monkeypatch, tmp_path):
    (tmp_path / "sglang.py").write_text("raise OSError('libcuda.so.1 is missing')")
    monkeypatch.delitem(sys.modules, "sglang", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert "OSError: libcuda.so.1 is missing" in EpGather.unavailable("cuda", 1, GEOMETRY)


def test_memory_is_dirtied_at_production_size(monkeypatch):
    rows, filled = 8192 * 10 * 4096, []
    monkeypatch.setattr(torch, "full", lambda shape, *_, **__: filled.extend(shape))
    dirty_free_memory(torch.device("cuda"), rows)
    assert rows in filled
