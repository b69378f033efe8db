"""Each routing does what its name says, and the data can tell everything apart."""

import hashlib

import numpy as np
import pytest
import torch

from epgate.gates.core.case import Case, InputSpec, RoutingSample
from epgate.gates.core.catalogue import ROUTINGS
from epgate.gates.core.check import raw
from epgate.gates.core.chunks import CPU
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import covering_routes, route
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

GEOMETRY = Geometry(hidden=16, experts=64, top_k=8, intermediate=8, max_tokens=24)


@pytest.mark.parametrize("world", [1, 2, 8, 16, 64])
def test_every_routing_is_well_formed_and_repeatable(world):
    for name in ROUTINGS:
        for number in range(3):
            routes, again = (route(RoutingSample(name, number), GEOMETRY, world, 7) for _ in range(2))
            assert np.array_equal(routes.ids, again.ids)
            assert routes.ids.shape == (routes.counts.sum(), 8) and routes.counts.max() <= 24
            assert ((routes.ids >= -1) & (routes.ids < 64)).all()
            assert all(len(set(ids[ids >= 0])) == (ids >= 0).sum() for ids in routes.ids)
            assert (route(RoutingSample(name, number), GEOMETRY, world, 7, inactive_slots=False).ids >= 0).all()


@pytest.mark.parametrize("world", [8, 16])
def test_the_names_hold(world):
    routes = {name: route(RoutingSample(name), GEOMETRY, world, 3) for name in ROUTINGS}
    load = {name: np.bincount(one.ids[one.ids >= 0], minlength=64) for name, one in routes.items()}
    by_rank = {name: counts.reshape(world, -1).sum(axis=1) for name, counts in load.items()}
    assert load["balanced"].min() > 0 and by_rank["balanced"].max() < 1.3 * by_rank["balanced"].mean()
    assert by_rank["skewed"].max() > 3 * by_rank["skewed"].mean()
    assert sorted(load["hot-expert"]) == [0] * 56 + [24 * world] * 8
    assert (load["empty-experts"] == 0).sum() > 32
    assert by_rank["starved-rank"].min() == 0 and routes["starved-rank"].counts.min() > 0
    assert routes["idle-rank"].counts.min() == 0 and by_rank["idle-rank"].min() > 0
    assert not routes["all-empty"].counts.any()
    assert len(set(routes["uneven"].counts)) == world
    assert {0, 8} < set((routes["dropped-slots"].ids < 0).sum(axis=1))


def test_a_trace_is_replayed_in_order_and_a_load_table_is_followed():
    trace = [[(token + slot) % 64 for slot in range(8)] for token in range(19)]
    replayed = route(RoutingSample("trace", ids=trace), GEOMETRY, 8, 0)
    assert replayed.ids.tolist() == trace and replayed.counts.tolist() == [3, 3, 3, 2, 2, 2, 2, 2]
    counts = np.bincount(
        route(RoutingSample("table", load=[20.0] + [1.0] * 31 + [0.0] * 32), GEOMETRY, 8, 0).ids.flatten()
    )
    assert len(counts) <= 32 and counts[0] > 2 * counts[1:].max()


def test_no_two_tokens_are_alike_even_in_narrow_rows():
    tokens = np.arange(70_000)
    assert len(raw(rows.rows_at(rows.stamped(rows.noise(1, 7)), tokens, CPU)).unique(dim=0)) == len(tokens)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_seed_keeps_its_rows_in_numpy_and_in_torch(as_on_a_gpu, monkeypatch):
    """A case that was saved by its seed must get the same inputs again."""
    if as_on_a_gpu:
        monkeypatch.setattr(rows, "_worked_out", lambda formula, *numbers: formula(*numbers))
    looked_up = rows.renumbered(rows.table(torch.arange(600.0).view(3, 5, 40)), np.arange(70_000)[::-1].copy())
    sources, tokens = (
        (rows.stamped(rows.noise(2**33 + 5, 40)), rows.normal(7, 40), looked_up),
        np.arange(0, 70_000, 137),
    )
    made = torch.cat([rows.rows_at(source, tokens, CPU, tokens % 8) for source in sources])
    assert hashlib.sha256(raw(made).numpy().tobytes()).hexdigest().startswith("63b301183ba5c51c")


def test_tabulated_rows_are_the_same_and_may_be_written_to():
    source, tokens = rows.noise(3, 16), np.array([4, 0, 4, 9])
    table = rows.tabulated(source, 10, 16)
    rows.rows_at(table, np.arange(10), CPU).zero_()
    assert torch.equal(raw(rows.rows_at(table, tokens, CPU)), raw(rows.rows_at(source, tokens, CPU)))


def test_the_payload_holds_every_bit_pattern():
    payload = rows.rows_at(rows.stamped(rows.patterns(512 + rows.STAMP)), np.arange(128), CPU)
    assert len(raw(payload)[:, rows.STAMP :].unique()) == 2**16


@pytest.mark.parametrize("world", [1, 8, 16, 64])
def test_covering_routes_reach_every_expert_and_leave_no_rank_idle(world):
    case = Case("every weight", GEOMETRY, RoutingSample("balanced"), {})
    routes = covering_routes(InputSpec(case, world, 3, Declaration(kind="layer")))
    assert routes.rows_by_expert(64).min() > 0 and routes.every_rank_sends()
    assert world == 1 or not route(RoutingSample("idle-rank"), GEOMETRY, world, 3).every_rank_sends()
