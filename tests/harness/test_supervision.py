"""Ranks that hang, raise, die or exit 0, with and without torchrun."""

import contextlib
import shutil
import signal
from pathlib import Path

import psutil
import pytest

CASES = ["--gate", "delivery", "--routing", "idle-rank", "--routing", "uneven", "--shrink", 0]
WORDS = {
    "Hangs": "rank 1 hung",
    "Raises": "rank 1 raised in dispatch",
    "Killed": "rank 1 was killed by SIGKILL",
    "Segfaults": "rank 1 was killed by SIGSEGV",
    "ExitsZero": "rank 1 exited early with code 0",
    "LeavesPolitely": "rank 1 raised in dispatch",
}


@pytest.fixture(autouse=True)
def _subjects(project):
    shutil.copy(Path(__file__).with_name("unruly.py"), project.folder)


def subjects(*names):
    return [word for name in names for word in ("--subject", f"unruly.py:{name}")]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def survivors(project):
    pids = [int(path.name) for path in (project.folder / "pids").iterdir()]
    assert pids
    return list(filter(is_alive, pids))


def check_receipts(project, names):
    receipts = {receipt.subject.code.entry: receipt for receipt in project.receipts()}
    assert len(project.receipts()) == len(names) and set(receipts) == set(names)
    for name, receipt in receipts.items():
        broken, later = receipt.results
        assert (broken.verdict, later.verdict, receipt.complete) == ("failed", "passed", True)
        assert WORDS[name] in broken.reason and not receipt.ranks_lost
        assert "in misbehave" in broken.reason or name == "Killed"  # SIGKILL leaves no time for a stack
    assert not survivors(project)


def test_each_breakdown_fails_its_case_and_the_rest_still_run(project):
    code, text = project("run", *subjects(*WORDS), "--world", 2, "--timeout", 8, *CASES)
    assert code == 1, text
    check_receipts(project, WORDS)
    assert "[bold]no[/bold]" in text and "\x1b" not in text and "\nPASSED" not in text


def test_a_receipt_says_when_its_last_case_left_no_ranks_to_tear_down(project):
    code, text = project("run", *subjects("Killed"), "--world", 1, *CASES[:2], "--routing", "all-empty", "--shrink", 0)
    assert code == 1, text
    assert [receipt.ranks_lost for receipt in project.receipts()] == [True]


@pytest.mark.slow
def test_the_same_under_torchrun(project, torchrun):
    names = ["Hangs", "Killed", "ExitsZero"]
    launcher = [*torchrun, "--nproc-per-node", "2"]
    code, text = project("run", *subjects(*names), "--timeout", 8, *CASES, launcher=launcher)
    assert code != 0, text
    check_receipts(project, names)


@pytest.mark.slow
def test_two_agents_write_one_set_of_receipts(project, torchrun):
    launcher = [*torchrun, "--nnodes", "2", "--nproc-per-node", "1", "--node-rank"]
    agents = [project.start("run", "--subject", "all-to-all", *CASES, launcher=[*launcher, node]) for node in "01"]
    (first, text), (second, quiet) = map(project.finish, agents)
    assert (first, second) == (0, 0), text + quiet
    (receipt,) = project.receipts()
    # Two agents on one machine are not two nodes, whatever they were told.
    assert (receipt.setting.world, receipt.setting.topology, receipt.setting.nodes) == (2, "cpu-processes", 1)
    assert "PASSED" in text and "PASSED" not in quiet


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_stopped_run_leaves_no_process_and_keeps_only_the_modes_that_ended(project, how):
    running = project.start("run", *subjects("Hangs"), "--world", 2, "--routing", "balanced", *CASES)
    project.wait_until((project.folder / "hanging").exists)
    project.wait_until(project.receipts)
    running.send_signal(how)
    code, text = project.finish(running)
    if how == signal.SIGKILL:
        project.wait_until(lambda: not survivors(project))
    else:
        assert code == 3 and "interrupted" in text and not survivors(project)
    (receipt,) = project.receipts()
    assert not receipt.complete
    assert [receipt.outcome(result) for result in receipt.results] == ["passed", "not_measured", "not_measured"]


@pytest.mark.slow
def test_an_interrupt_ends_both_hosts_of_the_default_run(project):
    running = project.start("run")
    supervisor = psutil.Process(running.pid)

    def has_ranks(child):
        with contextlib.suppress(psutil.NoSuchProcess):  # git, which a checkpoint asks, comes and goes
            return len(child.children(recursive=True)) > 1
        return False

    project.wait_until(lambda: sum(map(has_ranks, supervisor.children())) == 2)
    started = supervisor.children(recursive=True)
    running.send_signal(signal.SIGTERM)
    code, text = project.finish(running)
    assert code == 3 and "interrupted" in text
    assert not [process for process in started if is_alive(process.pid)]
    assert not all(receipt.complete for receipt in project.receipts())


@pytest.mark.parametrize("generation", [1, 2], ids=["keeper", "host"])
@pytest.mark.slow
def test_a_killed_host_leaves_no_process(project, generation):
    running = project.start("run", *subjects("Hangs"), "--world", 2, *CASES)
    project.wait_until((project.folder / "hanging").exists)
    victim = psutil.Process(running.pid)
    for _ in range(generation):
        (victim,) = victim.children()
    victim.kill()
    code, text = project.finish(running)
    assert code == 3 and "has gone" in text, text
    project.wait_until(lambda: not survivors(project))


@pytest.mark.slow
def test_an_error_whose_text_is_no_unicode_is_reported_and_saved(project):
    code, text = project("run", *subjects("RaisesOddText"), "--world", 2, *CASES, "--junit", "junit.xml")
    assert code == 1 and "Saved a failing case" in text, text
    assert r"caf\udc80" in project.receipts()[0].results[0].reason


@pytest.mark.parametrize("seconds, allowance, code, words", [(7, 900, 0, "PASSED"), (3600, 1, 3, "--compile-timeout")])
@pytest.mark.slow
def test_compiling_has_an_allowance_of_its_own(project, seconds, allowance, code, words):
    (project.folder / "nvcc").write_text(f"#!/bin/sh\nsleep {seconds}\n")
    (project.folder / "nvcc").chmod(0o755)
    one_mode = ["--world", 1, "--gate", "delivery", "--routing", "all-empty"]
    found, text = project("run", *subjects("Compiles"), *one_mode, "--timeout", 4, "--compile-timeout", allowance)
    assert found == code and words in text, text


@pytest.mark.parametrize("command, code, words", [("plan", 0, "world 2: "), ("selftest", 1, "without torchrun")])
@pytest.mark.slow
def test_other_commands_do_not_wait_for_the_launched_processes(project, torchrun, command, code, words):
    launcher = [*torchrun, "--nproc-per-node", "2"]
    options = ["--subject", "all-to-all", "--gate", "delivery"] if command == "plan" else []
    found, text = project(command, *options, launcher=launcher)
    assert found == code and words in text, text
