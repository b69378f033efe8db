"""What is on disk at each moment of a run. The ranks are stand-ins, and each case does as the test says."""

import errno
import os
import time
from types import SimpleNamespace

import pytest
from rich.console import Console

from epgate.harness.admission import policy_run
from epgate.harness.admission.judging import decide
from epgate.harness.admission.policy_file import read_policy
from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.provenance.digests import sha256_of
from epgate.harness.ranks.messages import Placement
from epgate.harness.run import checkpoints, measurement, planner, runner, session
from epgate.harness.run.case_result import CaseResult
from epgate.harness.run.probe import SubjectInfo
from epgate.harness.run.request import Request
from epgate.receipts import keys
from epgate.subjects.declaration import Declaration

PASSED, FAILED = CaseResult("passed", elements=1, digest="0"), CaseResult("failed", "wrong")
ENVIRONMENT = {"python": "3", "torch": "2", "platform": "linux"}
ROUTINGS = ["balanced", "skewed", "uneven"]
RULE = f'world = [2, 4]\ngates = "delivery"\nrouting = {ROUTINGS}'
QUIET = Console(quiet=True)


class Bench:
    def __init__(self, folder):
        self.folder, self.declared = folder, Declaration(kind="transport")
        self.ran = []  # world, gate, routing
        self.case = lambda ranks, routing: PASSED
        self.teardown = lambda: None
        self.variables = []

    def policy(self, rule):
        (path := self.folder / "policy.toml").write_text(
            f'trust = "key.pub"\n[[require]]\nsubject = "mine.py:Mine"\n{rule}'
        )
        return path

    def run(self, rule=RULE, **options):
        self.ran.clear()
        return policy_run.PolicyRun(self.policy(rule), Request(key="key", shrink=0, **options), QUIET).run()

    def run_plainly(self, console=QUIET, junit=None, **options):
        self.ran.clear()
        asked = Request(["mine.py:Mine"], [2, 4], ["delivery"], ROUTINGS, key="key", **options)
        return runner.run_request(asked, console, junit, resume=True)

    def assess(self, rule=RULE):
        policy = read_policy(self.policy(rule))
        return decide(policy, read_receipts([Request().out], policy.trusted.values())).assessments[0]

    def stop_at(self, world, routing, first=lambda ranks: None):
        def case(ranks, now):
            if (ranks.world, now) == (world, routing):
                self.case = lambda ranks, routing: PASSED
                first(ranks)
                raise KeyboardInterrupt
            return PASSED

        self.case = case


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)

    class Ranks:
        ranks_lost = False

        def __init__(self, cluster, subject, world, on_ranks, preload):
            self.world, self.backend, self.notes, self.placements = world, "gloo" if on_ranks else None, set(), []
            self.seen = [["module", subject.spec.file, sha256_of(subject.spec.file), "mine"], *bench.variables]

        def run(self, module, case, seed):
            self.placements = [Placement(node="here", gpu=None, gpu_id=None)] * self.world
            if (mode := (self.world, module.rpartition(".")[2], case.draw.routing)) not in bench.ran[-1:]:
                bench.ran.append(mode)
            return bench.case(self, case.draw.routing)

        def finish(self):
            return bench.teardown()

    def probe(cluster, spec, request, config):
        subject = SubjectInfo(spec, request, ENVIRONMENT, bench.declared)
        return SimpleNamespace(subject=subject, obstacle=lambda *_: None, free_gpu_memory=[])

    for module in (policy_run, session):
        monkeypatch.setattr(module, "Cluster", lambda *_: SimpleNamespace(close=lambda code: None))
    monkeypatch.setattr(measurement, "CaseRunner", Ranks)
    monkeypatch.setattr(measurement, "git_state", lambda spec: None)
    monkeypatch.setattr(planner, "Probe", probe)
    monkeypatch.setattr(runner, "_save", lambda measured: "")
    monkeypatch.setattr(checkpoints, "_HEAD_START_SECONDS", 60)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EPGATE_CACHE", str(tmp_path / "cache"))
    for name, text in zip(("key", "key.pub"), keys.generate(), strict=True):
        (tmp_path / name).write_bytes(text)
    (tmp_path / "mine.py").write_text("class Mine: ...\n")
    return bench


def wait_for(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("it never came to that")


def test_a_finished_run_leaves_one_file_for_each_setting_and_the_next_measures_what_is_new(bench):
    report = bench.run()
    assert report.exit_code == 0 and set(Request().out.iterdir()) == set(report.paths) and len(report.paths) == 2
    assert all(result.seconds is not None and not result.kept for one in report.receipts for result in one.results)
    assert (bench.run().exit_code, bench.ran) == (0, [])
    assert (bench.run(RULE.replace("]\ngates", ", 8]\ngates")).exit_code, {mode[0] for mode in bench.ran}) == (0, {8})
    (bench.folder / "mine.py").write_text("class Mine: pass\n")
    assert (bench.run().exit_code, len(bench.ran)) == (0, 6)


@pytest.mark.parametrize("how", ["run", "run_plainly"])
def test_a_mode_that_was_cut_short_is_measured_again_and_no_other(bench, how):
    bench.stop_at(4, "skewed", lambda ranks: wait_for(lambda: len(bench.assess().passed) == 4))
    assert getattr(bench, how)().exit_code == 3
    assert getattr(bench, how)().exit_code == 0
    assert [(world, routing) for world, _, routing in bench.ran] == [(4, "skewed"), (4, "uneven")]
    assert bench.assess().verdict == "passed"


@pytest.mark.parametrize("change", ["nothing", "seed", "code", "variable"])
def test_without_a_policy_only_the_same_unfinished_command_goes_on(bench, change, monkeypatch):
    bench.variables = [["variable", "MINE"]]
    bench.stop_at(4, "skewed")
    bench.run_plainly()
    if change == "nothing":
        bench.run_plainly()
    elif change == "code":
        (bench.folder / "mine.py").write_text("class Mine: pass\n")
    elif change == "variable":
        monkeypatch.setenv("MINE", "1")
    assert (bench.run_plainly(seed=int(change == "seed")).exit_code, len(bench.ran)) == (0, 6)


@pytest.mark.parametrize("how", ["run", "run_plainly"])
def test_an_interrupt_at_teardown_does_not_hide_its_failure(bench, how):
    def interrupted():
        bench.teardown = lambda: "rank 0 hung"
        raise KeyboardInterrupt

    bench.teardown = interrupted
    assert getattr(bench, how)().exit_code == 3
    assert bench.assess(RULE.replace("[2, 4]", "2")).verdict == "not_measured"
    assert (getattr(bench, how)().exit_code, bench.assess().verdict) == (1, "failed")
    assert sum(world == 2 for world, *_ in bench.ran) == 1


def test_a_failure_is_on_disk_before_the_next_case_begins(bench):
    verdicts = []

    def case(ranks, routing):
        verdicts.append(bench.assess().verdict)
        if len(verdicts) == 2:
            raise KeyboardInterrupt
        return FAILED

    bench.case = case
    assert (bench.run().exit_code, verdicts) == (1, ["not_measured", "failed"])


def test_a_file_that_only_a_later_mode_loads_is_bound_with_it(bench):
    (late := bench.folder / "late.py").write_text("A = 1\n")

    def case(ranks, routing):
        ranks.seen += [["module", str(late), sha256_of(late), "late"]] * (routing == "skewed")
        if routing == "uneven":
            wait_for(lambda: len(bench.assess().passed) == 2)
            late.write_text("A = 2\n")
            passed.extend(bench.assess().passed)
            raise KeyboardInterrupt
        return PASSED

    bench.case, passed = case, []
    assert (bench.run().exit_code, passed) == (3, [])


def test_a_change_under_a_run_voids_the_modes_that_it_had_saved(bench):
    source = (mine := bench.folder / "mine.py").read_text()

    def edit(ranks):
        wait_for(lambda: len(bench.assess().passed) == 4)
        mine.write_text("class Mine: pass\n")

    bench.stop_at(4, "skewed", edit)
    bench.run()
    mine.write_text(source)
    assert not bench.assess().passed


def test_a_disk_that_fills_before_a_failure_keeps_none_of_the_runs_passes(bench, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def case(ranks, routing):
        if (ranks.world, routing) == (4, "balanced"):
            wait_for(lambda: len(bench.assess().passed) == 3)
            monkeypatch.setattr(os, "fsync", full)
        return FAILED if ranks.world == 4 else PASSED

    bench.case = case
    assert (bench.run().exit_code, bench.assess().passed) == (1, ())


def test_receipts_that_do_not_add_up_with_the_new_ones_are_replaced_in_the_same_run(bench):
    bench.variables = [["variable", "MINE", "1"]]
    bench.stop_at(4, "uneven")
    bench.run()
    bench.variables = [["variable", "MINE", "2"]]
    assert (bench.run().exit_code, len(bench.ran), len(set(bench.ran))) == (0, 6, 6)


def test_a_mode_that_stays_unmeasured_is_tried_once(bench):
    bench.case = lambda ranks, routing: CaseResult("not_measured", "no memory") if routing == "skewed" else PASSED
    assert (bench.run().exit_code, len(bench.ran)) == (3, 6)
    assert (bench.run().exit_code, len(bench.ran)) == (3, 2)


def test_requirements_that_overlap_share_their_modes_and_a_direction_narrows(bench):
    second = 'world = 2\ngates = ["delivery", "gradients", "rerun"]\nrouting = "balanced"\ndirection = "backward"'
    bench.run(f'{RULE}\n[[require]]\nsubject = "mine.py:Mine"\n{second}')
    assert bench.ran[6:] == [(2, "gradients", "balanced")]


def test_a_kernel_is_trained_at_one_world_and_goes_on_in_one_form(bench):
    bench.declared = Declaration(kind="experts", activations=("swiglu", "geglu"))
    rule = 'world = [2, 4]\nrouting = "balanced"\ndirection = "backward"'
    bench.stop_at(2, "balanced")
    assert bench.run(rule).exit_code == 3
    report = bench.run(rule)
    assert (report.exit_code, [receipt.setting.world for receipt in report.receipts]) == (0, [2])


def test_fail_fast_ends_the_run_at_the_first_failure(bench):
    bench.case = lambda ranks, routing: FAILED if routing == "skewed" else PASSED
    report = bench.run_plainly(fail_fast=True)
    assert (report.exit_code, len(bench.ran), len(report.paths)) == (1, 2, 2)
    assert "--fail-fast" in report.receipts[1].results[0].reason
    assert (bench.run(fail_fast=True).exit_code, bench.ran) == (1, [])


def test_a_failure_before_the_interrupt_counts_though_it_does_not_come_again(bench, tmp_path):
    def case(ranks, routing):
        if ranks.world == 4:
            raise KeyboardInterrupt
        return FAILED if routing == "skewed" else PASSED

    bench.case = case
    assert bench.run_plainly().exit_code == 1
    bench.case, console = lambda ranks, routing: PASSED, Console(record=True)
    assert (bench.run_plainly(console, tmp_path / "junit.xml").exit_code, len(bench.ran)) == (1, 4)
    assert "FAILED before the interrupt, and not since: mine.py:Mine, world 2" in console.export_text()
    assert 'failures="1"' in (tmp_path / "junit.xml").read_text()
