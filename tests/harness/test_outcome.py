"""Merging the ranks' answers: only a whole set of clean ones that compared something is a pass."""

import pytest

from epgate.harness.ranks.pool import Answer
from epgate.harness.run.outcome import judge, name_ranks

CLEAN = {"findings": [], "elements": 5, "comparisons": ["bits"], "digest": "", "notes": [], "facts": {"k": "a"}}
WRONG = {**CLEAN, "findings": [{"stage": "combine", "message": "late", "step": 0}]}
SKIPPED = {**CLEAN, "left": "not_measured", "error": "no slot was used"}
CRASHED = {**CLEAN, "left": "gate_fault", "error": "KeyError"}


@pytest.mark.parametrize(
    "replies, verdict",
    [
        ([CLEAN, CLEAN], "passed"),
        ([], "not_measured"),
        ([CLEAN], "not_measured"),
        ([{**CLEAN, "elements": 0}] * 2, "not_measured"),
        ([CLEAN, SKIPPED], "not_measured"),
        ([CLEAN, CRASHED], "not_measured"),
        ([CLEAN, WRONG], "failed"),
        ([SKIPPED, WRONG], "failed"),
        ([CRASHED, WRONG], "failed"),
        ([CLEAN, {**CLEAN, "facts": {"k": "b"}}], "failed"),
    ],
)
def test_worst_first(replies, verdict):
    assert judge(Answer(2, dict(enumerate(replies)))).verdict == verdict


def test_a_rank_that_dies_after_its_reply_still_fails():
    assert judge(Answer(2, {0: CLEAN, 1: CLEAN}, ended={1: 0})).verdict == "failed"


def test_a_crash_of_the_gate_is_laid_at_our_door():
    assert judge(Answer(2, {0: CLEAN, 1: CRASHED})).internal


def test_the_earliest_stage_of_any_rank_leads():
    early = {**CLEAN, "findings": [{"stage": "dispatch", "message": "early", "step": 0}]}
    assert judge(Answer(2, {0: WRONG, 1: early})).reason == "dispatch, rank 1: early"


def test_ranks_are_named_in_runs():
    assert [name_ranks([3]), name_ranks([7, 0, 1, 2])] == ["rank 3", "ranks 0-2, 7"]
