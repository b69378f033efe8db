"""The call at a trainer's start-up."""

import importlib.util
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import epgate
from epgate.receipts.schema import Library

SIZES = {"hidden": 128, "experts": 64, "top_k": 8, "intermediate": 32, "max_tokens": 24}
HERE = {"epgate": "0.1.0", "python": "3.11", "torch": str(torch.__version__), "platform": "linux"}
TRAINER = f"""
import os, sys, epgate, torch.distributed as dist
check = epgate.require_admitted
rank = int(bool(os.fork()))
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
mode = dict(policy="policy.toml", device="cpu", geometry={SIZES}, group=dist.group.WORLD)
with open(f"rank{{rank}}.log", "w") as log:
    for more in ({{}}, {{"world": 8}}, {{"receipts": "nowhere"}} if rank else {{}}):
        try:
            print(check("mine.py:Mine", **{{"receipts": "receipts", **mode, **more}}), file=log)
        except epgate.NotAdmitted as error:
            print(error, file=log)
dist.barrier()
os._exit(rank and os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.fixture
def guard(project):
    def guard(subject="mine.py:Mine", rule="world = [8, 16]", **mode):
        mode = {"device": "cpu", "world": 8, "geometry": SimpleNamespace(**SIZES)} | mode
        return epgate.require_admitted(subject, policy=project.policy(rule), receipts=project.out, **mode)

    return guard


@pytest.fixture
def imported(project, monkeypatch):
    def imported(name, path):
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    return imported


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ({"world": 16}, "--world 16"),
        ({"world": 4}, "covers this mode"),
        ({"world": None}, "runs across ranks"),
        ({"topology": "multi-node"}, "another setting: topology"),
        ({"device": "cuda:63"}, "finds no device"),
        ({"geometry": None, "model": "olmoe"}, "--model olmoe"),
        ({"geometry": SIZES | {"max_tokens": 4096}}, "--tokens 4096"),
        ({"tokens": 25}, "--tokens 25"),
        ({"geometry": SIZES | {"hidden": None}}, "hidden"),
        ({"geometry": None}, "either"),
        ({"options": {"chunk": 2}}, "covers this mode"),
        ({"subject": "all-to-all"}, "covers this mode"),
        ({"rule": "wrold = 8"}, "unknown key"),
        ({"rule": 'direction = "forward"'}, "backward=True"),
        ({"rule": 'routing = "balanced"'}, "inactive_slots=True"),
    ],
)
def test_only_the_admitted_mode_may_start(project, guard, mode, message):
    project.measure(8, environment=HERE)
    project.measure(4, environment=HERE)
    assert guard() is None
    with pytest.raises(epgate.NotAdmitted, match=message):
        guard(**mode)


def test_unequal_tokens_need_a_pass_under_the_uneven_routing(project, guard):
    for world in (1, 8):
        project.measure(world, environment=HERE)
    even = 'world = [1, 8]\nrouting = ["balanced", "dropped-slots"]'
    with pytest.raises(epgate.NotAdmitted, match=r"for unequal_tokens=True.*routing uneven"):
        guard(rule=even, unequal_tokens=True)
    with pytest.warns(UserWarning, match="no pass under the routing uneven"):
        guard(rule=even)
    with warnings.catch_warnings(action="error"):
        guard(rule=even, unequal_tokens=False)
        guard(rule=even, unequal_tokens=True, world=1)
        guard(unequal_tokens=True)
        guard()


def test_an_accepted_limit_still_stops_a_trainer_that_would_pass_it(project, guard):
    project.measure(environment=HERE, subject={"limits": {"backward": False}})
    guard(rule='accept_limits = "backward"', backward=False)
    with pytest.raises(epgate.NotAdmitted, match="backward=True"):
        guard(rule='accept_limits = "backward"')


def test_a_trainer_must_say_that_it_stays_within_a_declared_number_of_tokens(project, guard):
    project.measure(environment=HERE, subject={"limits": {"max_tokens": 24}})
    with pytest.raises(epgate.NotAdmitted, match="give `tokens`"):
        guard(geometry=SIZES | {"max_tokens": None})
    guard(geometry=SIZES | {"max_tokens": None}, tokens=24)


def test_the_guard_checks_torch_and_the_libraries_that_verify_could_not(project, guard):
    project.measure(environment=HERE | {"torch": "2.0.0"})
    with pytest.raises(epgate.NotAdmitted, match=r"torch 2\.0\.0"):
        guard()
    library = Library(name="gpu_only_library", version="1", sha256="1" * 64)
    code = project.receipt().subject.code.model_copy(update={"libraries": (library,)})
    project.measure(environment=HERE, subject={"code": code})
    with pytest.raises(epgate.NotAdmitted, match="not installed here"):
        guard()


def test_a_fallback_that_was_measured_does_not_admit_the_fast_path(project, guard, tmp_path, monkeypatch):
    project.measure(environment=HERE, seen=[["lookup", "", "fast_path"], ["lookup", "", "iniconfig"]])
    guard()
    (tmp_path / "fast_path.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(epgate.NotAdmitted, match="measured without fast_path"):
        guard()


def test_a_class_is_judged_by_the_code_that_this_process_imported(project, guard, imported, tmp_path):
    project.measure(environment=HERE)
    imported("helper", project.folder / "helper.py")
    mine = imported("mine", project.folder / "mine.py").Mine
    with pytest.warns(UserWarning, match="Written after this process began"):
        guard(mine)
    with pytest.raises(epgate.NotAdmitted):
        guard(type("Mine", (mine,), {"__module__": __name__}))
    (tmp_path / "helper.py").write_text("SCALE = 2\n")
    imported("helper", tmp_path / "helper.py")
    with pytest.raises(epgate.NotAdmitted, match="imported helper from another file"):
        guard(mine)


def test_a_kernel_of_one_process_needs_no_world(project, guard):
    project.measure(1, environment=HERE, subject={"kind": "combine"}, setting={"backend": "none"})
    for world in (None, 32):
        assert guard(rule='world = 8\ngates = ["row-order", "gradients"]', world=world) is None


@pytest.fixture
def groups(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield dist.group.WORLD, dist.new_group([0])
    dist.destroy_process_group()


def test_a_subgroup_needs_the_subgroups_gate_whatever_the_policy_names(project, guard, groups):
    default, other = groups
    mode = {"rule": 'gates = ["delivery", "gradients"]', "world": None}
    project.measure(1, environment=HERE, only=lambda mode: mode.gate.name != "subgroups")
    guard(group=default, **mode)
    with pytest.raises(epgate.NotAdmitted, match="--world 8 --gate subgroups"):
        guard(group=other, **mode)
    for prime in (2, 3):
        project.measure(prime, environment=HERE)
        with pytest.raises(epgate.NotAdmitted, match="--gate subgroups"):
            guard(group=other, **mode)
    project.measure(4, environment=HERE)
    guard(group=other, **mode)
    project.measure(8, environment=HERE, change={"subgroups": {"verdict": "failed", "reason": "the wrong ranks"}})
    guard(group=default, **mode)
    with pytest.raises(epgate.NotAdmitted, match="the wrong ranks"):
        guard(group=other, **mode)


@pytest.mark.slow
def test_a_group_is_observed_and_one_ranks_refusal_stops_all(project, repository, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("PYTHONPATH", str(repository), prepend=os.pathsep)
    for world in (2, 8):
        project.measure(world, environment=HERE)
    project.policy("world = [2, 8]")
    subprocess.run([sys.executable, "-c", TRAINER], check=True, timeout=300)
    for rank in (0, 1):
        admitted, claimed, alone = (project.folder / f"rank{rank}.log").read_text().splitlines()
        assert (admitted, "the group has 2 ranks" in claimed, "nowhere" in alone) == ("None", True, True)
