"""Production geometry: one rank's share of the experts, and a sample of each one's channels."""

import pytest

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.experts import boundaries, gradients, problem
from epgate.gates.experts.sizes import own_case
from epgate.subjects.declaration import Declaration
from epgate.subjects.faults.experts_sound import Loop
from epgate.subjects.faults.hooks import with_gradient
from epgate.subjects.protocols import Geometry

DEEPSEEK = Geometry(hidden=7168, experts=256, top_k=8, intermediate=2048, max_tokens=24)


def setting(device, geometry=DEEPSEEK):
    return CaseBuilder(geometry, 1, device, Declaration(kind="experts"), "balanced")


@pytest.mark.parametrize(("device", "experts", "world"), [("cuda", 32, 8), ("cpu", 16, 16)])
def test_a_large_model_is_tested_as_one_ranks_share(device, experts, world):
    case = own_case(setting(device), "")
    assert (case.geometry.hidden, case.geometry.intermediate, case.geometry.experts) == (7168, 2048, experts)
    assert case.params["note"] == f"tested {experts} of 256 experts: one rank's share at world {world}"


def test_a_trace_keeps_its_routes_to_that_share():
    case = own_case(setting("cuda"), "", RoutingSample("trace", 1, ids=[[0, 31, 32, 40, 63, 64, 255, -1]]))
    assert case.draw.ids == [[-1, -1, 0, 8, 31, -1, -1, -1]]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_row_count_fits_into_its_case(device):
    for case in boundaries.cases(setting(device)):
        assert max(case.params.get("rows", [0])) <= case.geometry.max_tokens


class StrayGradient(Loop):
    def read(self, name, stack):
        return with_gradient(super().read(name, stack), lambda grad: grad + (stack == 0).all(dim=2, keepdim=True))


@pytest.mark.parametrize(("subject", "words"), [(Loop, None), (StrayGradient, "not zero, where zero is due")])
def test_channels_outside_the_sample_must_get_no_gradient(trial_of, monkeypatch, subject, words):
    monkeypatch.setattr(problem, "_LIVE_WEIGHTS", 0)
    trial = trial_of(subject, Case("", Geometry(40, 6, 2, 100, 9), RoutingSample("balanced"), {"note": "a share"}))
    gradients.run(trial)
    assert "a share" in trial.notes
    assert words in trial.check.findings[0].message if words else not trial.check.findings
