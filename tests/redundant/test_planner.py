import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from epgate.subjects.redundant.planner import balance


def check_plan(ids, experts, slots, padding):
    """Deal out `ids`, a [T,K] array for each rank, and hold the result against the whole contract."""
    world, local = len(ids), experts // len(ids)
    counts = np.stack([np.bincount(part[part >= 0], minlength=experts) for part in ids])
    plan = balance(counts, slots)
    ranks = [plan.destinations(rank, part) for rank, part in enumerate(ids)]
    assert all(((where >= 0) == (part >= 0)).all() for where, part in zip(ranks, ids, strict=True))
    arrivals = [
        np.concatenate([part[where == rank] for where, part in zip(ranks, ids, strict=True)]) for rank in range(world)
    ]
    loads = [len(arrived) for arrived in arrivals]
    assert sum(loads) == counts.sum()
    assert max(loads) - min(loads) <= (counts.sum() % world > 0)
    for rank, arrived in enumerate(arrivals):
        ends, listed = plan.cu_seqlens(rank, padding), np.array(plan.experts_to_copy(rank))
        sizes, places = np.diff(ends, prepend=0), plan.places(rank, padding, arrived)
        groups = ends.searchsorted(places, side="right")
        assert len(set(places.tolist())) == len(arrived)
        assert (np.concatenate([np.arange(experts), listed])[groups] == arrived).all()
        assert (sizes == -(-np.bincount(groups, minlength=len(ends)) // padding) * padding).all()
        assert ends[-1] <= len(arrived) + 2 * local * (padding - 1)
        assert ((sizes[experts:] > 0) == (listed >= 0)).all()
        assert not sizes[listed[listed >= 0]].any()
        borrowed = {expert for expert in arrived.tolist() if expert // local != rank}
        assert len({expert // local for expert in borrowed}) <= 1
        assert (listed >= 0).sum() == min(slots, len(borrowed))
        busiest_first = sorted(borrowed, key=lambda expert: ((arrived == expert).sum(), expert), reverse=True)
        assert listed[listed >= 0].tolist() == busiest_first[:slots]
    return plan


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    tokens=st.lists(st.integers(0, 12), min_size=1, max_size=16),
    local=st.integers(1, 6),
    top_k=st.integers(1, 4),
    slots=st.integers(1, 7),
    padding=st.sampled_from([1, 3, 16, 128]),
    evenness=st.sampled_from([0.02, 0.3, 10.0]),
    seed=st.integers(0, 2**16),
)
def test_any_routing_is_conserved_balanced_and_listed(tokens, local, top_k, slots, padding, evenness, seed):
    rng, experts = np.random.default_rng(seed), local * len(tokens)
    load = rng.dirichlet(np.full(experts + 1, evenness))
    check_plan([rng.choice(experts + 1, (count, top_k), p=load) - 1 for count in tokens], experts, slots, padding)


def test_a_donor_fills_a_whole_deficit_and_then_borrows():
    plan = balance(np.array([[0, 0, 7, 0, 5, 0], [0] * 6, [0] * 6]), 2)
    assert plan.shares.T.tolist() == [[0, 0, 4, 0, 0, 0], [0, 0, 3, 0, 1, 0], [0, 0, 0, 0, 4, 0]]
    assert [plan.experts_to_copy(rank) for rank in range(3)] == [[2, -1], [4, -1], [-1, -1]]


def test_experts_must_divide_among_ranks():
    with pytest.raises(ValueError, match="5 experts cannot be shared evenly among 2 ranks"):
        balance(np.zeros((2, 5), np.int64), 1)


@pytest.mark.parametrize("world", [8, 16, 64])
@pytest.mark.parametrize("slots", [1, 8])
def test_a_load_table(load_table, world, slots):
    rng = np.random.default_rng(0)
    for load in np.array(json.loads(load_table.read_text())["logical_count"]):
        clocks = rng.standard_exponential((world, 256, len(load))) / load
        plan = check_plan(list(clocks.argsort(axis=2)[:, :, :8]), len(load), slots, 128)
        assert any(plan.borrowed)
