"""A waiver excuses a measured failure, and nothing else."""

from datetime import UTC, date, datetime, timedelta

import pytest

import epgate
from epgate.harness.provenance.digests import sha256_of
from epgate.receipts.policy import Waiver
from epgate.receipts.waivers import holds

FAIL = {"verdict": "failed", "reason": "token 3 is wrong"}
KNOWN = {("gradients", "all-empty"): FAIL}
SIZES = {"hidden": 128, "experts": 64, "top_k": 8, "intermediate": 32, "max_tokens": 24}
TODAY = datetime.now(UTC).date()  # by the time that a test runs, it may be tomorrow


def day(ahead):
    return TODAY + timedelta(days=ahead)


def waiver(**changes):
    keys = {"subject": '"mine.py:Mine"', "gate": '"gradients"', "routing": '["all-empty"]'}
    keys |= {"reason": '"no rank is [b]idle[/b]"', "until": day(1)} | changes
    return "\n[[waive]]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items() if value is not None)


def verify(project, waivers=None, rule="world = 8", **options):
    return project.verify(rule + (waivers or waiver()), **options)


def states(project, waivers=None):
    return [one["state"] for one in verify(project, waivers, as_json=True).json["waivers"]]


@pytest.mark.parametrize("form", [{}, {"as_json": True}, {"as_markdown": True}])
def test_a_waived_failure_admits_and_is_always_shown(project, form):
    project.measure(change=KNOWN)
    assert project.verify().code == 1
    said = verify(project, **form)
    assert said.code == 0 and "idle" in said.text and str(day(1)) in said.text
    assert states(project) == ["used"]


@pytest.mark.parametrize(
    ("changes", "code", "state"),
    [
        ({"routing": None}, 0, "used"),
        ({"routing": '"all-empty"', "until": f'"{day(1)}"'}, 0, "used"),
        ({"subject": '"./mine.py:Mine"'}, 0, "used"),
        ({"until": day(-1)}, 1, "expired"),
        ({"routing": '"skewed"'}, 1, "unused"),
        ({"gate": '"delivery"'}, 1, "unused"),
        ({"subject": '"mine.py:Other"'}, 1, "unused"),
        ({"subject": '"gone.py:Mine"'}, 1, "unused"),
    ],
)
def test_a_waiver_covers_only_what_it_names(project, changes, code, state):
    project.measure(change=KNOWN)
    said = verify(project, waiver(**changes))
    assert (said.code, states(project, waiver(**changes))) == (code, [state])
    assert state == "used" or state in said.text.lower()


def test_a_waiver_holds_to_the_end_of_its_day_in_utc():
    one = Waiver(subject="mine.py:Mine", gate="gradients", reason="known", until=date(2027, 3, 1))
    times = ("2027-03-01T23:59:59Z", "2027-03-02T08:00+09:00", "2027-03-02T00:00Z", "2027-03-01T20:00-08:00")
    assert [holds(one, datetime.fromisoformat(time)) for time in times] == [True, True, False, False]


def test_a_renewed_waiver_outlasts_the_old_one_and_another_failure_still_denies(project):
    project.measure(change=KNOWN)
    assert states(project, waiver(until=day(-1)) + waiver()) == ["expired", "used"]
    project.measure(change={("gradients", "skewed"): FAIL})
    assert verify(project).code == 1


@pytest.mark.parametrize(
    "failing",
    [
        None,
        {"world": 4},
        {"complete": False},
        {"setting": {"geometry": SIZES | {"max_tokens": 7}}},
        {"created": datetime.now(UTC) - timedelta(days=40)},
        {"suite": "a" * 64},
    ],
)
def test_a_waiver_never_excuses_what_was_not_measured(project, failing):
    project.measure(change={("gradients", "all-empty"): {"verdict": "not_measured", "reason": "no memory"}})
    if failing:
        project.measure(only=lambda mode: mode.gate.name == "gradients", change=KNOWN, **failing)
    assert verify(project, top='max_age = "30d"').code == 3
    project.measure(only=lambda mode: mode.gate.name == "gradients", change=KNOWN)
    assert verify(project, top='max_age = "30d"').code == 0


def test_a_waived_failure_may_be_the_only_required_mode(project):
    project.measure(change=KNOWN)
    assert verify(project, rule='world = 8\ngates = "gradients"\nrouting = "all-empty"').code == 0


def test_a_waived_failure_of_older_code_holds_nothing_back_once_it_is_measured_again(project):
    (extra := project.folder / "extra.py").write_text("A = 1\n")
    project.measure(change=KNOWN, seen=[["module", str(extra), sha256_of(extra), "extra"]])
    (project.folder / "helper.py").write_text("SCALE = 2\n")
    assert verify(project).code == 3
    project.measure(change=KNOWN)
    assert verify(project).code == 0


def test_a_routing_file_is_waived_by_its_bytes(project):
    (trace := project.folder / "trace.json").write_text("[[1]]")
    project.measure()
    project.measure(change={("gradients", "skewed"): FAIL | {"routing_sha256": sha256_of(trace)}})
    assert [verify(project, waiver(routing=name)).code for name in ('"trace.json"', '"skewed"')] == [0, 1]
    trace.write_text("[[2]]")
    assert verify(project, waiver(routing='"trace.json"')).code == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reason": None}, "[[waive]] 1: no `reason`"),
        ({"reason": '"  "'}, "say why"),
        ({"until": None}, "no `until`"),
        ({"until": "0"}, "give a day"),
        ({"until": "2030-01-01T00:00:00Z"}, "give a day"),
        ({"until": '"2030-02-31"'}, "until = "),
        ({"until": None, "expires": day(1)}, "did you mean 'until'"),
        ({"gate": '"gradient"'}, "did you mean 'gradients'"),
        ({"gate": '"teardown"'}, "unknown gate"),
        ({"gate": '["gradients", "delivery"]'}, "gate = "),
        ({"routing": '"all-emtpy"'}, "did you mean 'all-empty'"),
        ({"routing": "[]"}, "an empty list"),
    ],
)
def test_a_bad_waiver_is_named(project, changes, words):
    said = verify(project, waiver(**changes))
    assert said.code == 2 and words in said.text


def test_the_guard_honours_a_waiver_and_warns_of_it(project):
    import torch

    def guard(**changes):
        policy = project.policy("world = 8" + waiver(**changes))
        epgate.require_admitted(
            "mine.py:Mine", policy=policy, receipts=project.out, device="cpu", world=8, geometry=SIZES
        )

    here = project.receipt().environment.model_copy(update={"torch": str(torch.__version__)})
    project.measure(change=KNOWN, environment=here)
    with pytest.warns(UserWarning, match="waived.*idle"):
        guard()
    with pytest.raises(epgate.NotAdmitted, match=str(day(-1))):
        guard(until=day(-1))


def test_kept_modes_count_once_some_ranks_have_shut_down_at_that_world(project):
    project.measure(complete=False, change={"delivery": {"kept": True}})
    project.measure(4)
    rule = 'world = 8\ngates = "delivery"'
    said = project.verify(rule, as_json=True)
    (missing,) = said.json["requirements"][0]["missing"]
    assert said.code == 3 and "shut down" in missing["reason"]
    project.measure(only=lambda mode: mode.gate.name == "gradients")
    assert (project.verify(rule).code, project.verify().code) == (0, 3)


def test_a_waived_crash_that_ends_the_ranks_leaves_their_teardown_to_be_seen(project):
    project.measure(change=KNOWN, ranks_lost=True)
    assert verify(project).code == 3
    project.measure(only=lambda mode: mode.gate.name == "delivery")
    assert verify(project).code == 0
