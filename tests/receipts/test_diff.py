"""What `diff` tells a reviewer."""

import hashlib
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from epgate.harness.commands.diff import diff
from epgate.harness.review.promises import promise_changes
from epgate.receipts.schema import Library
from epgate.subjects.declaration import Declaration, Limits

FAIL = {"verdict": "failed", "reason": "token 3 is wrong", "rerun": "epgate run --gate delivery"}
SKIP = {"verdict": "not_measured", "reason": "no GPU"}
OLD, NEW = Path("old"), Path("receipts")


def declaring(**stated):
    """A subject's part of a receipt, as a run records it."""
    whole = Declaration(**{"kind": "transport", **stated}).model_dump(mode="json", exclude_defaults=True)
    return {name: whole[name] for name in whole.keys() & {"kind", "reduction", "limits", "features"}} | {
        "declaration": whole
    }


def capacity(**stated):
    return {"limits": {"capacity": {"per": "sender-expert", "keeps": "first", **stated}}}


def delivery(mode):
    return mode.gate.name == "delivery" and mode.routing == "balanced"


def edit(project, scale=2):
    (project.folder / "helper.py").write_text(f"SCALE = {scale}\n")


def test_diff_sorts_each_kind_of_change(project):
    project.measure(out=OLD, change={"shapes": SKIP})
    assert project.call(diff, OLD, OLD, check=True).text.startswith("No differences")
    edit(project)
    change = {("delivery", "skewed"): FAIL, ("gradients", "uneven"): {"output_sha256": "1" * 64}}
    project.measure(change=change, only=lambda mode: mode.gate.name != "arithmetic")
    report = project.call(diff, OLD, NEW, as_json=True).json
    parts = ("lost", "gained", "verdicts_changed", "outputs_changed")
    assert [[(c["gate"], c["routing"]) for c in report[part]] for part in parts] == [
        [("arithmetic", "balanced")],
        [("shapes", "balanced")],
        [("delivery", "skewed")],
        [("gradients", "uneven")],
    ]
    assert [(change["what"], change["name"]) for change in report["dependencies_changed"]] == [("file", "helper.py")]
    said = project.call(diff, OLD, NEW)
    assert said.code == 0 and said.text.startswith("FAILED: 1 mode newly failed; 1 mode no longer measured")
    assert ["passed", "FAILED", "1", "delivery", "under", "skewed"] in map(str.split, said.text.splitlines())
    assert (project.call(diff, OLD, NEW, check=True).code, project.call(diff, NEW, OLD, check=True).code) == (1, 3)


def test_outputs_of_another_seed_are_not_called_changed(project):
    old = project.measure()
    new = project.measure(seed=1, change={"delivery": {"output_sha256": "1" * 64}})
    report = project.call(diff, old, new, as_json=True).json
    assert (report["outputs_changed"], bool(report["outputs_not_compared"])) == ([], True)


@pytest.mark.parametrize(("limits", "part"), [({"max_tokens": 128}, "outputs_not_compared"), ({}, "outputs_changed")])
def test_outputs_of_cases_that_a_new_limit_cut_down_are_not_called_changed(project, limits, part):
    old, smaller = project.measure(only=delivery), {"delivery": {"output_sha256": "1" * 64, "elements": 3}}
    new = project.measure(only=delivery, subject={"limits": limits}, change=smaller)
    assert len(project.call(diff, old, new, as_json=True).json[part]) == 1


@pytest.mark.parametrize(
    ("name", "strong", "weak"),
    [
        ("reduction", {"reduction": "canonical_v1"}, {}),
        ("features", {"features": ["in-flight", "collective-refusal"]}, {"features": ["in-flight"]}),
        ("activations", {"activations": ["swiglu", "geglu"]}, {}),
        ("formats", {"formats": ["bf16", "mxfp4"]}, {"formats": ["mxfp4"]}),
        ("backward", {}, {"limits": {"backward": False}}),
        ("deterministic", {"limits": {"batch_invariant": False}}, {"limits": {"deterministic": False}}),
        ("max_tokens", {}, {"limits": {"max_tokens": 4096}}),
        ("max_tokens", {"limits": {"max_tokens": 4096}}, {"limits": {"max_tokens": 128}}),
        ("promotion_interval", {"limits": {"promotion_interval": 32}}, {}),
        ("promotion_interval", {}, {"limits": {"promotion_interval": 256}}),
        ("promotion_interval", {"limits": {"promotion_interval": 1024}}, {"limits": {"promotion_interval": False}}),
        ("width_multiple", {}, {"limits": {"width_multiple": 16}}),
        ("capacity", capacity(factor=2), capacity(factor=1.25)),
        ("fp32_routing_weights", {}, {"limits": {"fp32_routing_weights": False}}),
        ("worlds", {}, {"limits": {"worlds": [8]}}),
        ("worlds", {"limits": {"worlds": [8, 16]}}, {"limits": {"worlds": [8]}}),
        ("width_multiple", {"limits": {"width_multiple": 8}}, {"limits": {"width_multiple": 16}}),
    ],
)
def test_a_weakened_promise_is_lost_coverage_even_where_every_mode_is_as_before(project, name, strong, weak):
    project.measure(out=OLD, subject=declaring(**strong), only=delivery)
    project.measure(subject=declaring(**weak), only=delivery)
    said = project.call(diff, OLD, NEW, check=True, as_json=True)
    assert (said.code, [change["name"] for change in said.json["promises_weakened"]]) == (3, [name])
    assert not said.json["lost"] and project.call(diff, OLD, NEW).code == 0
    back = project.call(diff, NEW, OLD, check=True, as_json=True)
    assert (back.code, [change["name"] for change in back.json["promises_added"]]) == (0, [name])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"reduction": "canonical_v1"}, {"reduction": "fp32_products"}),
        (capacity(factor=2), capacity(factor=1.25, keeps="heaviest")),
        ({"wire": "fp8"}, {"wire": "fp8_pow2"}),
        ({"kind": "combine"}, {"kind": "wgrad"}),
        ({"features": ["in-flight"]}, {"features": ["collective-refusal"]}),
        ({"limits": {"width_multiple": 8}}, {"limits": {"width_multiple": 12}}),
    ],
)
def test_a_promise_that_is_exchanged_for_another_is_not_kept(project, one, other):
    receipts = [project.receipt(subject=declaring(**stated)) for stated in (one, other)]
    for pair in (receipts, receipts[::-1]):
        assert [change.weakened for change in promise_changes(*pair)] == [True]


def test_the_order_of_a_list_is_no_promise(project):
    lists = (["in-flight", "collective-refusal"], ["collective-refusal", "in-flight"])
    assert not list(promise_changes(*(project.receipt(subject=declaring(features=names)) for names in lists)))


@pytest.mark.parametrize(
    "name", sorted({*Declaration.model_fields, *Limits.model_fields, "from_the_future"} - {"limits"})
)
def test_no_declaration_can_change_unseen(project, name):
    receipt, stated = project.receipt(subject=declaring()), {name: "other"}
    changed = {"limits": stated} if name in Limits.model_fields else {"declaration": {"kind": "transport", **stated}}
    other = receipt.model_copy(update={"subject": receipt.subject.model_copy(update=changed)})
    changes = [*promise_changes(receipt, other), *promise_changes(other, receipt)]
    assert [change.name for change in changes] == [name, name] and any(change.weakened for change in changes)


def test_receipts_of_format_1_are_compared_by_what_they_recorded(project):
    project.measure_in_format_1(out=OLD, subject={"reduction": "canonical_v1"}, only=delivery)
    project.measure(subject=declaring(activations=["geglu"], limits={"backward": False}), only=delivery)
    weakened = project.call(diff, OLD, NEW, as_json=True).json["promises_weakened"]
    assert {(change["name"], change["old"], change["new"]) for change in weakened} == {
        ("reduction", "canonical_v1", "any_order"),
        ("backward", True, False),
    }
    kept = Path(__file__).with_name("format1") / "receipts"
    said = project.call(diff, kept, kept, check=True)
    assert said.code == 0 and said.text.startswith("No differences: 6 modes failed as before")


def test_a_subject_that_no_longer_loads_has_failed_and_has_no_promises_to_compare(project):
    project.measure(out=OLD, subject=declaring(reduction="canonical_v1"))
    crash = {"gate": "load", "routing": "none", "direction": "forward", "cases": 1, "elements": 0, **FAIL}
    project.measure(subject={"kind": None}, results=[crash])
    said = project.call(diff, OLD, NEW, check=True, as_json=True)
    assert (said.code, said.json["promises_weakened"]) == (1, [])


@pytest.mark.parametrize("form", [{}, {"as_markdown": True}, {"html": Path("-")}])
def test_promises_come_first_then_files_then_verdicts_then_coverage(project, form):
    project.measure(out=OLD, subject=declaring(reduction="canonical_v1"))
    edit(project)
    project.measure(subject=declaring(limits={"deterministic": False}))
    text = project.call(diff, OLD, NEW, **form).text
    order = ["WEAKENED", "4 promises weakened", "Promises weakened", "canonical_v1", "Files and libraries changed"]
    order += [
        "helper.py",
        "Verdicts and coverage changed",
        "past a declared limit",
        "Coverage now",
        "deterministic = False",
    ]
    assert sorted(order, key=text.index) == order


def test_one_folder_is_compared_with_itself_and_a_policy_says_which_code_is_here(project):
    project.measure(subject=declaring(limits={"max_tokens": 128}))
    edit(project)
    project.measure(subject=declaring())
    assert project.call(diff, NEW, check=True).text.startswith("NOTHING LOST: 1 promise added")
    edit(project, scale=1)  # reverted, so the older receipts count again
    said = project.call(diff, NEW, check=True, policy=project.policy())
    assert said.code == 3 and [line.split(":")[0] for line in said.text.splitlines()[:2]] == ["WEAKENED", "ADMITTED"]
    edit(project, scale=3)
    assert project.call(diff, NEW, NEW, check=True, policy=project.policy()).code == 0  # staleness is for `verify`
    said = project.call(diff, NEW, policy=project.policy())
    assert [line.split(":")[0] for line in said.text.splitlines()[:2]] == ["NOT MEASURED", "DENIED"]


@pytest.mark.parametrize(("days", "code", "word"), [(1, 0, "WAIVED"), (-1, 1, "FAILED")])
def test_a_waiver_is_shown_and_excuses_a_new_failure_until_its_date(project, days, code, word):
    project.measure(out=OLD)
    edit(project)
    project.measure(change={("gradients", "all-empty"): FAIL})
    until = datetime.now(UTC).date() + timedelta(days)
    waiver = f'[[waive]]\nsubject = "mine.py:Mine"\ngate = "gradients"\nreason = "no rank is idle"\nuntil = {until}'
    policy = project.policy(f"world = 8\n{waiver}")
    for form in ({}, {"as_markdown": True}, {"html": Path("-")}):
        said = project.call(diff, OLD, NEW, check=True, policy=policy, **form)
        assert said.code == code and said.text.index(f"{word}:") < said.text.index("no rank is idle")
        assert said.text.index(str(until)) < said.text.index("Files and libraries")
    assert project.call(diff, OLD, NEW, check=True).code == 1


def test_coverage_on_a_machine_with_other_builds_of_a_library_is_compared_too(project):
    def measure(out, device):
        code = project.receipt().subject.code
        library = Library(name="triton", version=device, sha256=hashlib.sha256(device.encode()).hexdigest())
        subject = {"code": code.model_copy(update={"libraries": (library,)})}
        project.measure(out=out, subject=subject, setting={"device": device}, only=delivery)

    for out, device in ((OLD, "cuda"), (OLD, "cpu"), (NEW, "cuda")):
        measure(out, device)
    edit(project)
    measure(NEW, "cpu")  # and the GPU's receipt beside it is of the code before
    assert [change["setting"][:4] for change in project.call(diff, OLD, NEW, as_json=True).json["lost"]] == ["cuda"]
    measure(NEW, "cuda")
    assert project.call(diff, OLD, NEW, as_json=True).json["unchanged"] == 2


def test_an_empty_side_is_never_called_the_same(project):
    project.measure(out=OLD)
    gone, first = project.call(diff, OLD, NEW), project.call(diff, NEW, OLD, check=True)
    assert (gone.code, gone.text[:12], first.code, first.text[:18]) == (3, "NOT MEASURED", 0, "NOTHING TO COMPARE")
    shutil.rmtree(OLD)
    assert project.call(diff, OLD, NEW).code == 2
