"""Merging the ranks' replies: only a whole set of clean ones that compared something is a pass."""

import pytest

from epgate.harness.ranks.messages import CaseReport, Interruption, RankDump
from epgate.harness.ranks.pool import Replies
from epgate.harness.run.case_result import judge, name_ranks


def report(**changes):
    return CaseReport(**{"elements": 5, "comparisons": ["bits"], "facts": {"k": "a"}, **changes})


CLEAN = report()
WRONG = report(mismatches=[(0, "combine", "late")])
SKIPPED = report(interruption=Interruption(cause="not_measured", error="no slot was used"))
CRASHED = report(interruption=Interruption(cause="gate_crashed", error="KeyError"))


@pytest.mark.parametrize(
    "reports, verdict",
    [
        ([CLEAN, CLEAN], "passed"),
        ([], "not_measured"),
        ([CLEAN], "not_measured"),
        ([report(elements=0)] * 2, "not_measured"),
        ([CLEAN, SKIPPED], "not_measured"),
        ([CLEAN, CRASHED], "not_measured"),
        ([CLEAN, report(interruption=Interruption(cause="abandoned"))], "not_measured"),
        ([CLEAN, WRONG], "failed"),
        ([SKIPPED, WRONG], "failed"),
        ([CRASHED, WRONG], "failed"),
        ([CLEAN, report(facts={"k": "b"})], "failed"),
    ],
)
def test_worst_first(reports, verdict):
    assert judge(Replies(2, dict(enumerate(reports)))).verdict == verdict


def test_a_rank_that_dies_after_its_reply_still_fails():
    assert judge(Replies(2, {0: CLEAN, 1: CLEAN}, exited={1: 0})).verdict == "failed"


def test_a_crash_of_the_gate_is_a_fault_in_epgate():
    assert judge(Replies(2, {0: CLEAN, 1: CRASHED})).internal


@pytest.mark.parametrize(
    "first, compiling, verdict, remedy",
    [
        (CLEAN, False, "failed", "longer --timeout"),
        (CLEAN, True, "not_measured", "--compile-timeout"),
        (WRONG, True, "failed", "late"),
    ],
)
def test_a_rank_that_is_still_compiling_has_not_hung(first, compiling, verdict, remedy):
    result = judge(Replies(2, {0: first}, silent={1: RankDump()}, overdue="past the deadline", compiling=compiling))
    assert result.verdict == verdict and remedy in result.reason


def test_the_earliest_stage_of_any_rank_leads():
    early = report(mismatches=[(0, "dispatch", "early")])
    assert judge(Replies(2, {0: WRONG, 1: early})).reason == "dispatch, rank 1: early"


def test_ranks_are_named_in_runs():
    assert [name_ranks([3]), name_ranks([7, 0, 1, 2])] == ["rank 3", "ranks 0-2, 7"]
