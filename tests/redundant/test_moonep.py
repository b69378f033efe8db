from types import SimpleNamespace

import pytest
import torch

from epgate.subjects.adapters import moonep
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(hidden=128, experts=8, top_k=2, intermediate=128, max_tokens=4)


class First:
    def __init__(self, S, H, K, E, num_ep_ranks, B=None): ...
    def prefetch_weight(self, plan, *, full_gate_weight): ...


class Second:
    def __init__(self, S, H, K, E, num_ep_ranks): ...
    def prefetch_weight(self, plan, *, local_gate_weight, gate_prefetch_buffer): ...


class Between(First):
    prefetch_weight = Second.prefetch_weight


def library(buffer, multicast=True):
    memory = SimpleNamespace(nvl_multicast_supported=lambda: multicast)
    return SimpleNamespace(__name__="other", Buffer=buffer, buffer=memory)


@pytest.mark.parametrize(
    ("found", "gpus", "world", "cause"),
    [
        (library(First), 2, 2, None),
        (library(Second), 2, 2, None),
        (library(Between), 2, 2, "neither of the two known APIs"),
        (library(First, multicast=False), 2, 2, "no multicast support"),
        (library(First), 1, 2, "1 GPUs for 2 ranks"),
        (library(First), 4, 3, "odd world"),
    ],
)
def test_what_keeps_it_from_being_measured(monkeypatch, found, gpus, world, cause):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    monkeypatch.setattr(moonep, "_library", lambda: found)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    reason = moonep.MoonEP.unavailable("cuda", world, GEOMETRY)
    assert reason is None if cause is None else cause in reason


def test_ranks_on_several_nodes_are_not_measured(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    assert "only 8 of the 16 ranks" in moonep.MoonEP.unavailable("cuda", 16, GEOMETRY)


@pytest.mark.parametrize(
    ("buffer", "geometry", "slots", "cause"),
    [
        (Second, GEOMETRY, 1, "always has E/R=4 slots"),
        (First, Geometry(96, 8, 2, 128, 4), 4, "hidden % 128"),
        (First, Geometry(128, 64, 33, 128, 4), 4, "top_k <= 32"),
    ],
)
def test_sizes_are_refused_before_any_allocation(buffer, geometry, slots, cause):
    with pytest.raises((ValueError, NotImplementedError), match=cause):
        moonep.open_buffer(library(buffer), SimpleNamespace(world=2), geometry, slots, 128)
