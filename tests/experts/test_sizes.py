"""Production geometry: every expert, at its real widths."""

import numpy as np
import pytest

from epgate.gates.common import boundaries
from epgate.gates.core.case import CaseBuilder, InputSpec, RoutingSample
from epgate.gates.core.driver import batch_of
from epgate.gates.experts import forward
from epgate.gates.inputs.routing import covering_routes, routes_of
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

DEEPSEEK = Geometry(hidden=7168, experts=256, top_k=8, intermediate=2048, max_tokens=24)


def builder_of(device, *traces, **limits):
    declared = Declaration(kind="experts", limits=limits)
    return CaseBuilder(DEEPSEEK, 1, device, declared, "trace" if traces else "balanced", traces)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_large_model_is_tested_whole(device):
    sizes = {
        (c.geometry.hidden, c.geometry.intermediate, c.geometry.experts) for c in forward.cases(builder_of(device))
    }
    assert sizes == {(7168, 2048, 256)}


@pytest.mark.parametrize("most", [None, 5, 24])
def test_every_expert_gets_a_row_however_few_tokens_a_call_takes(most):
    builder = builder_of("cpu", max_tokens=most)
    covering = [case for case in forward.cases(builder) if case.params.get("values") == "every weight"]
    ids = [covering_routes(InputSpec(case, 1, 3, builder.declared)).ids for case in covering]
    assert np.unique(np.concatenate(ids)).tolist() == list(range(256))


@pytest.mark.parametrize(("most", "world"), [(None, 1), (5, 1), (24, 8)])
def test_with_many_slots_every_expert_also_gets_a_token_that_weighs_it_alone(most, world):
    geometry = Geometry(hidden=8, experts=64, top_k=22, intermediate=20, max_tokens=most or 24)
    declared, weighed = Declaration(kind="layer", limits={"max_tokens": most}), set()
    for case in forward.cases(CaseBuilder(geometry, world, "cpu", declared, "balanced")):
        if case.params.get("values") == "every weight alone":
            batch = batch_of(InputSpec(case, world, 3, declared))
            assert (batch.weights.count_nonzero(dim=1) == 1).all()
            assert all(len(set(ids)) == 22 for ids in batch.routes.ids.tolist())
            weighed |= set(batch.routes.ids[batch.weights.numpy() != 0].tolist())
    assert weighed == set(range(64))


def test_a_trace_keeps_its_routes():
    builder = builder_of("cuda", RoutingSample("trace", 1, ids=[[0, 31, 32, 40, 63, 64, 255, -1]]))
    case = next(forward.cases(builder))
    assert routes_of(InputSpec(case, 1, 0, builder.declared)).ids.tolist() == case.draw.ids == builder.file_draws[0].ids


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_row_count_fits_into_its_case(device):
    counted = [case for case in boundaries.cases(builder_of(device)) if "rows" in case.params]
    assert counted and all(sum(case.params["rows"]) <= case.geometry.max_tokens for case in counted)
