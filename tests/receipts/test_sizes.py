"""Evidence counts for the size that ran: the experts, the tokens, and no toy in silence."""

import pytest
import torch

import epgate

V3 = {"hidden": 7168, "experts": 256, "top_k": 8, "intermediate": 2048, "max_tokens": 24}
SMALL = {"hidden": 128, "experts": 64, "top_k": 8, "intermediate": 32, "max_tokens": 24}
HERE = {"epgate": "0.1.0", "python": "3.11", "torch": str(torch.__version__), "platform": "linux"}
FAIL = {"verdict": "failed", "reason": "token 3 is wrong"}
EXPERTS = {"subject": {"kind": "experts"}, "environment": HERE, "only": lambda mode: mode.gate.name == "forward"}
RULE = 'gates = "forward"\nmodel = "deepseek-v3"\n'


def share(experts, top_k=8):
    return {"geometry": V3 | {"experts": experts, "top_k": top_k}, "whole_geometry": V3, "model": "deepseek-v3"}


def guard(project, rule, **mode):
    files = {"policy": project.policy(rule), "receipts": project.out}
    return epgate.require_admitted("mine.py:Mine", device="cpu", world=8, backward=False, **files, **mode)


@pytest.fixture(params=[1, 2])
def an_eighth(request, project):
    if request.param == 2:
        return project.measure(1, setting=share(32), **EXPERTS)
    change = {"forward": {"notes": ["tested 32 of 256 experts: one rank's share at world 8"]}}
    return project.measure_in_format_1(1, setting={"geometry": V3, "model": "deepseek-v3"}, change=change, **EXPERTS)


def test_a_share_counts_for_that_share_and_never_for_the_whole_model(project, an_eighth):
    assert project.verify(RULE + "share = 8").code == 0
    assert project.verify('gates = "forward"\nshare = 8').code == 0
    for rule, words in ((RULE, "--share 1 "), (RULE + "share = 4", "--share 4 "), (RULE + "share = 1", "--share 1 ")):
        said = project.verify(rule, as_json=True)
        assert (said.code, f"--model deepseek-v3 {words}" in said.text) == (3, True)
    assert project.verify('gates = "forward"\nshare = 4').code == 3


def test_the_guard_asks_for_a_share_by_its_keyword(project, an_eighth):
    mode = {"model": "deepseek-v3", "tokens": 24}
    for rule in (RULE + "share = 8", 'gates = "forward"'):
        guard(project, rule, share=8, **mode)
        for other in (None, 4):
            with pytest.raises(epgate.NotAdmitted):
                guard(project, rule, share=other, **mode)
    for bad in (0, 3, True):
        with pytest.raises(epgate.NotAdmitted, match="share"):
            guard(project, RULE, share=bad, **mode)


def test_a_share_has_no_more_slots_than_experts(project):
    project.measure(1, setting=share(4, top_k=4), **EXPERTS)
    assert project.verify(RULE + "share = 64").code == 0
    said = project.verify(RULE + "share = 3")
    assert (said.code, "evenly" in said.text) == (2, True)


def test_a_failure_on_a_share_denies_the_whole_model(project):
    project.measure(1, setting={"geometry": V3}, **EXPERTS)
    assert [project.verify(RULE + rule).code for rule in ("", "share = 8")] == [0, 3]
    project.measure(1, setting=share(32), change={"forward": FAIL}, **EXPERTS)
    assert project.verify(RULE).code == 1


def test_a_transport_has_no_share(project):
    project.measure(setting=share(32))
    said = project.verify('world = 8\nmodel = "deepseek-v3"\nshare = 8')
    assert (said.code, "hold expert weights" in said.text) == (3, True)


@pytest.mark.parametrize(
    ("note", "noted", "spared"),
    [
        ("intermediate scaled down from 2048 to 8", "plan", 3),
        ("experts scaled down from 256 to 16", "swiglu", 0),
        ("tested 64 of 256 experts: 8 on each rank, to fit in memory", "plan", 3),
    ],
)
def test_every_note_of_format_1_that_tells_of_a_smaller_size_is_heeded(project, note, noted, spared):
    redundant = {"subject": {"kind": "redundant"}, "setting": {"geometry": V3}}
    project.measure_in_format_1(change={noted: {"notes": [note]}}, **redundant)
    rule = 'world = 8\nmodel = "deepseek-v3"\ngates = '
    assert [project.verify(f'{rule}"{gate}"').code for gate in (noted, "slots")] == [3, spared]
    assert project.verify("world = 8").code == 0


def test_each_number_of_tokens_in_a_list_is_required(project):
    rule = "world = 8\ntokens = [24, 4096]"
    project.measure(environment=HERE)
    said = project.verify(rule, as_json=True)
    assert (said.code, "--tokens 4096" in said.text) == (3, True)
    guard(project, rule, geometry=SMALL)
    project.measure(environment=HERE, setting={"geometry": SMALL | {"max_tokens": 4096}})
    assert project.verify(rule).code == 0
    with pytest.raises(epgate.NotAdmitted, match="covers this mode"):
        guard(project, rule, geometry=SMALL, tokens=25)


def test_a_policy_that_leaves_the_size_open_is_told_which_size_met_it(project):
    project.measure(setting={"geometry": V3 | {"max_tokens": 1}})
    for rule, unnamed in (
        ("", "no `model` or `tokens`"),
        ("tokens = 1", "no `model`,"),
        ('model = "deepseek-v3"', "no `tokens`"),
    ):
        said = project.verify(f"world = 8\n{rule}")
        assert (said.code, unnamed in said.text, "1 token a rank, H=7168" in said.text) == (0, True, True)
    assert "Warning" not in project.verify('world = 8\ntokens = 1\nmodel = "deepseek-v3"').text


@pytest.mark.parametrize("rule", ["world = 8", "world = 8\ntokens = 24"])
def test_a_guard_that_names_no_tokens_warns_and_a_failure_at_any_number_denies_it(project, rule):
    project.measure(environment=HERE)
    sizes = SMALL | {"max_tokens": None}
    with pytest.warns(UserWarning, match="24 tokens a rank"):
        guard(project, rule, geometry=sizes)
    project.measure(environment=HERE, setting={"geometry": SMALL | {"max_tokens": 240}}, change={"delivery": FAIL})
    with pytest.raises(epgate.NotAdmitted, match="token 3 is wrong"):
        guard(project, rule, geometry=sizes)
    guard(project, rule, geometry=sizes, tokens=24)
