"""Sizes, memory and shares. The subject's process and the machine's memory are stood in for."""

from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from epgate.gates.core.case import RoutingSample
from epgate.gates.core.footprint import footprint
from epgate.gates.core.host_memory import free_host_memory
from epgate.harness.errors import UsageError
from epgate.harness.inputs.models import PRESETS
from epgate.harness.run import planner, shares
from epgate.harness.run.deadline import default_deadline
from epgate.harness.run.memory import Node
from epgate.harness.run.probe import SubjectInfo
from epgate.harness.run.request import Request
from epgate.harness.views import plans as view
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

GIB = 2**30
DEEPSEEK = Geometry(7168, 256, 8, 2048, 4096)


@pytest.fixture
def plan(monkeypatch):
    def make(kind, host=1000 * GIB, gpus=(), **options):
        def probe(cluster, spec, request, config):
            subject = SubjectInfo(spec, request, {}, Declaration(kind=kind))
            return SimpleNamespace(subject=subject, free_gpu_memory=gpus, obstacle=lambda *_: None)

        monkeypatch.setattr(planner, "Probe", probe)
        monkeypatch.setattr(planner, "free_host_memory", lambda: host)
        return planner.Planner(Request(**{"subjects": ["all-to-all"], "routings": ["skewed"], **options})).plans(None)

    return make


def test_each_size_and_world_has_a_plan_of_its_own(plan):
    plans = plan("transport", gates=["delivery"], worlds=[2, 4], tokens=[4096, 1, 4096])
    assert [(one.geometry.max_tokens, one.world) for one in plans] == [(1, 2), (1, 4), (4096, 2), (4096, 4)]
    assert plans[0].title == "all-to-all, world 2, 1 token"
    assert {case.geometry.max_tokens for case in plans[-1].modes[0].cases} == {4096}


def test_memory_is_judged_by_the_cases_that_are_planned(plan):
    request = {"model": "qwen3-30b", "tokens": [4096], "worlds": [8]}
    (forward,), (backward,) = (plan("transport", gates=[gate], **request) for gate in ("delivery", "gradients"))
    assert GIB < forward.memory.host < backward.memory.host
    assert plan("transport", host=forward.memory.host, gates=["delivery"], **request)[0].case_count
    with pytest.raises(UsageError, match=r"4096 tokens a rank at H=2048.* GiB of memory"):
        plan("transport", host=forward.memory.host, gates=["gradients"], **request)


def test_ranks_that_share_a_gpu_share_its_memory(plan):
    request = {"model": "deepseek-v3", "tokens": [4096], "worlds": [8], "gates": ["delivery"], "device": "cuda"}
    (apart,) = plan("transport", gpus=[80 * GIB] * 8, **request)
    assert (
        apart.memory.device == apart.memory.device_per_rank > footprint("transport", DEEPSEEK, 8, "cuda", False).tensors
    )
    (shared,) = plan("transport", gpus=[800 * GIB] * 2, **request)
    assert shared.memory.device == 4 * apart.memory.device
    with pytest.raises(UsageError, match="of GPU memory"):
        plan("transport", gpus=[800 * GIB, shared.memory.device - 1], **request)


def test_a_model_that_fits_runs_whole_and_one_that_does_not_as_a_share(plan):
    request = {"model": "deepseek-v3", "gates": ["forward"]}
    (whole,) = plan("experts", **request)
    assert (whole.geometry.experts, whole.share, whole.share_note) == (256, 1, None)
    (part,) = plan("experts", host=whole.memory.host - 1, **request)
    experts = 256 // part.share
    assert part.share > 1 and part.memory.host < whole.memory.host
    assert f"tested {experts} of 256 experts: one rank's share at world {part.share}" in part.modes[0].notes
    assert max(case.geometry.experts for case in part.modes[0].cases) == experts
    described = view.as_json([part], PRESETS["deepseek-v3"].form)
    assert (described["geometry"]["experts"], described["jobs"][0]["geometry"]["experts"]) == (256, experts)
    with pytest.raises(UsageError, match="GiB of memory"):
        plan("experts", host=whole.memory.host - 1, share=1, **request)


def test_a_share_can_be_asked_for(plan):
    (one,) = plan("experts", model="mixtral", share=8, gates=["forward"])
    assert (one.geometry.experts, one.geometry.top_k) == (1, 1) and one.share_note.endswith("with top-k 1")
    assert plan("transport", model="mixtral", share=8, gates=["delivery"], worlds=[2])[0].geometry.experts == 8
    with pytest.raises(UsageError, match="--share 3: 8 experts cannot be shared"):
        plan("experts", model="mixtral", share=3)
    with pytest.raises(UsageError, match="With --share 4, 2 experts cannot be shared evenly among 4"):
        plan("layer", model="mixtral", share=4, worlds=[4])


def test_every_world_divides_a_share_that_is_fallen_back_to():
    assert shares.candidates("layer", replace(DEEPSEEK, experts=384), [8, 16], Request()) == [1, 2, 3, 4, 6, 8, 12, 24]
    assert shares.candidates("experts", Geometry(128, 64, 8, 32, 10**9), [], Request()) == [1]


def test_a_routing_file_is_cut_down_to_a_share():
    share, takes_all = Geometry(8, 2, 2, 8, 2), Declaration(kind="experts")
    trace = RoutingSample("trace", 1, ids=[[0, 3, 2], [5, 4, 3]])
    assert shares.routed_to(trace, share, 3, takes_all).ids == [[1, 0], [1, -1]]
    no_inactive = Declaration(kind="experts", limits={"inactive_slots": False})
    assert shares.routed_to(trace, share, 3, no_inactive).load == pytest.approx([1, 2])
    table = RoutingSample("table", 2, load=[1, 2, 3, 4, 5, 6])
    assert shares.routed_to(table, share, 3, takes_all).load == pytest.approx([5, 6])


def test_a_gate_whose_own_sizes_do_not_fit_is_not_measured(plan, monkeypatch):
    real = Node.memory_for

    def memory_for(node, kind, world, cases):
        wide = any(geometry.hidden > 128 for geometry, _ in cases)
        return replace(real(node, kind, world, cases), host=2000 * GIB * wide)

    monkeypatch.setattr(Node, "memory_for", memory_for)
    (one,) = plan("combine", routings=["balanced"])
    skips = {mode.gate.name: mode.skip for mode in one.modes}
    assert skips["row-order"] is None and "GiB of memory" in skips["boundaries"]
    with pytest.raises(UsageError, match="GiB of memory"):
        plan("combine", routings=["balanced"], gates=["boundaries"])


@pytest.mark.parametrize(
    "line, folder, limit, used, cache",
    [
        ("0::/job/task", "", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/job/task", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_free_memory_is_what_the_jobs_cgroup_has_left(tmp_path, monkeypatch, line, folder, limit, used, cache):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert free_host_memory(tmp_path) == 5000
    job = tmp_path / "sys/fs/cgroup" / folder / "job"
    files = {tmp_path / "proc/self/cgroup": line, job / limit: "1000", job / used: "400", job / "task" / limit: "max"}
    for path, text in {**files, job / "memory.stat": f"anon 300\n{cache} 100"}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert free_host_memory(tmp_path) == 700


def test_the_default_deadline_grows_with_the_case():
    assert default_deadline("transport", Geometry(128, 64, 8, 32, 24), 8, "cpu") == 60
    moving, computing = (default_deadline(kind, DEEPSEEK, 8, "cpu") for kind in ("transport", "layer"))
    assert 60 < default_deadline("transport", DEEPSEEK, 8, "cuda") < moving < computing
