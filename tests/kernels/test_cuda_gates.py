"""What the CUDA-only gates and the SGLang subject decide before they reach a GPU."""

import sys

import pytest
import torch

from epgate.gates.flight import dirty_free_memory
from epgate.gates.large_offsets import LIMIT, sample_rows
from epgate.subjects.adapters.sglang import EpGather
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(128, 64, 8, 32, 24)


@pytest.mark.parametrize("hidden", [128, 4096, 7168])
@pytest.mark.parametrize("count", [3, 242, 400_000])
def test_sampled_rows_are_distinct_and_on_both_sides(hidden, count):
    total, rows = sample_rows(hidden, count, seed=1)
    assert len(set(rows.tolist())) == count
    assert (rows.min(), rows.max()) == (0, total - 1)
    assert count // 3 <= (rows * hidden >= LIMIT).sum() <= count - count // 3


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
    assert filled == [rows, rows, 2 * rows]
