"""What `verify` admits, and what it never does."""

import shlex
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from epgate.gates.core.catalogue import modes
from epgate.harness.commands.verify import verify
from epgate.harness.errors import UsageError
from epgate.harness.provenance.digests import sha256_of
from epgate.harness.run.signing import open_signer
from epgate.receipts.schema import Library

FAIL = {"verdict": "failed", "reason": "token 3 is wrong"}
OLMOE = {"hidden": 2048, "experts": 64, "top_k": 8, "intermediate": 1024, "max_tokens": 24}
H100 = {"device": "cuda", "gpu": "NVIDIA H100", "backend": "nccl", "topology": "shared-gpu"}


def ago(**span):
    return datetime.now(UTC) - timedelta(**span)


def commands(said):
    return [shlex.split(text) for text in {gap["command"] for gap in said.json["requirements"][0]["missing"]}]


def test_no_receipts_are_not_measured_and_a_missing_folder_is_bad_usage(project):
    said = project.verify()
    assert said.code == 3
    assert project.call(verify, [project.folder / "nowhere"], project.policy()).code == 2


def test_one_command_leads_and_measures_all_that_is_missing(project):
    whole = "epgate run --policy policy.toml --out receipts --key ci.key"
    rule = 'world = [8, 16]\ndevice = ["cpu", "cuda"]'
    lines = project.verify(rule).text.splitlines()
    assert [line.strip() for line in lines if "epgate run" in line] == [whole] == [lines[2].strip()]
    assert project.verify(rule, as_markdown=True).text.count("epgate run") == 1
    assert project.verify(rule, as_json=True).json["command"] == whole
    assert "--policy policy.toml --root . --out" in project.verify(root=project.folder).text
    assert "with a GPU for each rank" in project.verify('device = "cuda"\ntopology = "gpu-per-rank"').text
    project.measure()
    assert "epgate run" not in project.verify().text


def test_what_a_run_of_the_policy_would_not_measure_has_its_own_command(project):
    own = "run --subject mine.py:Mine --world 8 --out receipts --key ci.key"
    (other := project.folder / "other").mkdir()
    for said in (project.verify("world = 8\nnodes = 2"), project.call(verify, [project.out, other], project.policy())):
        assert own in said.text and "--policy" not in said.text
    said = project.verify('world = 8\nnodes = 2\n[[require]]\nsubject = "mine.py:Mine"\nworld = 4')
    assert own in said.text and "run --policy" in said.text and "--world 4" not in said.text


def test_the_suggested_command_names_a_trusted_key_or_cannot_run(project, monkeypatch):
    def key():
        (command,) = commands(project.verify(as_json=True))
        return command[command.index("--key") + 1]

    project.key("other")
    trusted, untrusted = ((project.folder / f"{name}.key").read_text() for name in ("ci", "other"))
    monkeypatch.setenv("EPGATE_KEY", untrusted)
    assert key() == "ci.key"
    (project.folder / "ci.key").write_text(untrusted)
    with pytest.raises(UsageError, match="cannot be read"):
        open_signer(key())
    monkeypatch.setenv("EPGATE_KEY", trusted)
    assert open_signer(key()).public_key.id == project.signing.public_key.id
    named = key()
    monkeypatch.delenv("EPGATE_KEY")
    with pytest.raises(UsageError, match="empty"):
        open_signer(named)
    (project.folder / ".epgate").mkdir()
    (project.folder / ".epgate/local.key").write_text(trusted)
    assert key() == ".epgate/local.key"


def test_runs_and_keys_add_up(project):
    project.measure(8, only=lambda mode: mode.routing == "balanced", seed=1)
    project.measure(8, only=lambda mode: mode.routing != "balanced", signing=project.key("next"), out=project.out / "b")
    both = '"ci.key.pub", "next.key.pub"'
    assert project.verify(trust=both).code == 0
    assert project.verify("", trust=both).code == 3  # no world given: 8 and 16
    project.measure(16)
    assert project.verify("", trust=both).code == 0


@pytest.mark.parametrize(
    ("only", "rule", "flag"),
    [
        (lambda mode: mode.gate.name != "gradients", 'gates = ["delivery"]', ["--gate", "gradients"]),
        (lambda mode: mode.routing != "skewed", 'routing = "balanced"', ["--routing", "skewed"]),
        (lambda mode: mode.gate.direction == "forward", 'direction = "forward"', ["--gate", "gradients"]),
    ],
)
def test_a_narrow_run_meets_only_a_narrow_requirement(project, only, rule, flag):
    project.measure(only=only)
    assert project.verify(f"world = 8\n{rule}").code == 0
    said = project.verify(as_json=True)
    assert said.code == 3
    (command,) = commands(said)
    assert " ".join(flag) in " ".join(command)


@pytest.mark.parametrize(
    "rule",
    [
        "world = 16",
        "world = [8, 4]",
        'world = 8\ndevice = "cuda"',
        'world = 8\ndevice = ["cpu", "cuda"]',
        'world = 8\ntopology = "multi-node"',
        'world = 8\nmodel = "olmoe"',
        "world = 8\ntokens = 25",
        "world = 8\nnodes = 2",
        'world = 8\nbackend = "nccl"',
        'world = 8\nwire = "fp8"',
        'world = 8\ngpu = "NVIDIA H100"',
        'world = 8\ntorch = "2.13"',
        "world = 8\noptions = { chunk = 1 }",
        'world = 8\nreduction = "canonical_v1"',
        'world = 8\nkind = "layer"',
        'world = 8\nfeatures = ["in-flight"]',
        'world = 8\ngates = ["delivery", "in-flight"]',
        'world = 8\ngates = ["row-order"]',
        'world = 8\ngates = ["delivery", "arithmetic"]\nrouting = ["skewed"]',
        'world = 8\nlibraries = { deep_ep = "1.2.1" }',
    ],
)
def test_evidence_never_carries_over_to_another_mode(project, rule):
    project.measure()
    assert project.verify(rule).code == 3


def test_every_pin_can_be_met(project):
    project.measure(
        subject={"options": {"chunk": 1}, "reduction": "canonical_v1", "features": ["in-flight"]},
        setting=H100 | {"geometry": OLMOE},
    )
    rule = """world = 8.0
        device = "cuda"
        topology = "shared-gpu"
        gpu = "NVIDIA H100"
        backend = "nccl"
        nodes = 1
        wire = "bf16"
        model = "olmoe"
        tokens = 24
        torch = "2.13.0"
        kind = "transport"
        reduction = "canonical_v1"
        features = "in-flight"
    """
    assert project.verify(rule + "options = { chunk = 1 }").code == 0
    assert project.verify(rule + "options = { chunk = true }").code == 3
    assert project.verify(rule).code == 3


@pytest.mark.parametrize(
    "other",
    [{"geometry": OLMOE, "model": "olmoe"}, {"topology": "gpu-per-rank"}, {"gpu": "NVIDIA B200"}, {"backend": "gloo"}],
)
def test_unlike_settings_do_not_add_up(project, other):
    rule = 'device = "cuda"'
    project.measure(8, setting=H100)
    project.measure(16, setting=H100 | other)
    said = project.verify(rule)
    assert (said.code, "do not add up" in said.text) == (3, True)
    project.measure(8, setting=H100 | other)
    assert project.verify(rule).code == 0


def test_the_default_model_is_one_setting_at_worlds_that_round_it_up(project):
    project.measure(4)
    rounded = project.receipt().setting.geometry.model_dump() | {"experts": 66}
    project.measure(3, setting={"geometry": rounded, "model": "config.json"})
    assert project.verify("world = [3, 4]").code == 3
    project.measure(3, setting={"geometry": rounded})
    assert project.verify("world = [3, 4]").code == 0


def test_the_command_repeats_the_setting_that_it_must_add_up_with(project):
    setting = {"geometry": OLMOE | {"max_tokens": 7}, "model": "gone.json"}
    project.measure(8, setting=setting, subject={"options": {"mode": "it's; $(x)"}})
    (command,) = commands(project.verify('options = { mode = "it\'s; $(x)" }', as_json=True))
    wanted = ["--world", "16", "--model", "olmoe-1b-7b", "--tokens", "7", "--option", 'mode="it\'s; $(x)"']
    assert command[command.index("--world") : command.index("--out")] == wanted


def test_one_process_evidence_stands_for_any_world_but_not_any_topology(project):
    for world in (1, 8):
        project.measure(world, subject={"kind": "combine"}, setting={"backend": "none"})
    assert project.verify("world = 8").code == 0
    assert project.verify('world = 8\ngates = "row-order"\ntopology = "multi-node"').code == 3
    project.measure(1, subject={"kind": "combine"}, change={"row-order": FAIL})
    assert project.verify("world = 8").code == 1


def test_a_gate_that_trains_a_kernel_on_ranks_needs_one_world_unless_the_policy_names_it(project):
    experts = {"kind": "experts"}
    project.measure(1, subject=experts, only=lambda mode: not mode.on_ranks)
    (command,) = commands(project.verify("world = [8, 16]", as_json=True))
    assert "--world 8 --gate training" in " ".join(command)
    project.measure(2, subject=experts)
    assert [project.verify(f"world = {world}").code for world in (2, 16)] == [0, 3]
    project.measure(8, subject=experts)
    assert [project.verify(rule).code for rule in ("", "world = [8, 16]", "world = 16")] == [0, 0, 0]
    assert project.verify('world = [8, 16]\ngates = "training"').code == 3
    project.measure(4, subject=experts, change={"training": FAIL})
    assert project.verify("world = 8").code == 1


def test_bytes_that_depend_on_the_world_deny_though_each_world_was_measured_alone(project):
    def measure(world, digest, **fields):
        project.measure(world, change={"world-invariance": {"invariants": {"probes": digest * 64}}}, **fields)

    measure(4, "1")
    measure(8, "1")
    measure(2, "3", seed=1)
    measure(16, "2")
    assert project.verify("world = [2, 4, 8]").code == 0
    said = project.verify("world = [8, 16]")
    assert (said.code, "other bytes at worlds 8 and 16" in said.text) == (1, True)


@pytest.mark.parametrize(
    "failing",
    [
        {},
        {"complete": False},
        {"created": ago(days=400)},
        {"setting": {"geometry": OLMOE}},
        {"setting": {"topology": None, "backend": None}},
        {"change": {("delivery", "skewed"): FAIL | {"routing": "trace.json", "routing_sha256": "1" * 64}}},
    ],
)
def test_a_failure_is_not_cancelled_by_a_pass_beside_it(project, failing):
    project.measure(**{"change": {("delivery", "skewed"): FAIL}} | failing)
    project.measure()
    said = project.verify(top='max_age = "30d"')
    assert (said.code, "token 3 is wrong" in said.text) == (1, True)


def test_a_failure_outside_the_required_modes_is_noted_unless_it_is_outside_any_gate(project):
    project.measure(8, change={"gradients": FAIL})
    project.measure(4, change={"delivery": FAIL})
    said = project.verify('world = 8\ndirection = "forward"')
    assert (said.code, "failed result(s)" in said.text) == (0, True)
    project.measure(8, change={("gradients", "skewed"): FAIL | {"gate": "teardown", "routing": "none"}})
    assert project.verify('world = 8\ngates = "delivery"').code == 1


def test_a_gate_that_runs_on_the_cpu_only_by_name_is_required_only_by_name(project):
    project.measure()
    said = project.verify('world = 8\ngates = "large-offsets"', as_json=True)
    assert (project.verify().code, said.code, "--gate large-offsets" in said.text) == (0, 3, True)
    project.measure(change={("delivery", "balanced"): FAIL | {"gate": "large-offsets"}})
    assert [project.verify(f"world = 8\n{rule}").code for rule in ("", 'gates = "rerun"')] == [1, 0]


def test_a_failure_of_older_code_does_not_hold_back_its_mend(project):
    project.measure(change={"delivery": FAIL})
    (project.folder / "helper.py").write_text("SCALE = 2\n")
    assert project.verify().code == 3
    project.measure()
    assert project.verify().code == 0


@pytest.mark.parametrize(
    ("weak", "why"),
    [
        ({"complete": False}, "interrupted"),
        ({"change": {("delivery", "uneven"): {"elements": 0}}}, "compared nothing"),
        ({"change": {("delivery", "uneven"): {"cases": 0}}}, "compared nothing"),
        ({"change": {"delivery": {"verdict": "not_measured", "reason": "no GPU"}}}, "no GPU"),
        ({"change": {("delivery", "uneven"): {"routing_sha256": "1" * 64}}}, "no receipt"),
        ({"results": ()}, "no receipt"),
        ({"created": ago(days=31)}, "max_age"),
        ({"created": ago(days=-1)}, "future"),
        ({"suite": "a" * 64}, "another version of the gates"),
    ],
)
def test_what_is_no_pass_is_made_good_by_a_real_one(project, weak, why):
    project.measure(**weak)
    said = project.verify(top='max_age = "30 days"')
    assert (said.code, why in said.text) == (3, True)
    project.measure(created=ago(days=29))
    assert project.verify(top='max_age = "30 days"').code == 0
    assert project.verify('world = 8\nmax_age = "4w"', top='max_age = "30 days"').code == 3


def test_a_policy_can_accept_an_earlier_suite(project):
    project.measure(suite="a" * 64)
    assert project.verify(top=f'accept_suites = ["{"a" * 64}"]').code == 0


@pytest.mark.parametrize("limit", ["backward", "inactive_slots", "deterministic", "batch_invariant"])
def test_declaring_a_limit_does_not_admit_a_change(project, limit):
    project.measure(subject={"limits": {limit: False}})
    said = project.verify()
    assert (said.code, "accept_limits" in said.text) == (3, True)
    assert project.verify(f'world = 8\naccept_limits = ["{limit}"]').code == 0
    assert project.verify('world = 8\ngates = "delivery"\nrouting = "balanced"').code == 0


def test_what_lies_past_an_accepted_limit_is_still_not_admitted(project):
    project.measure(subject={"limits": {"backward": False}})
    assert project.verify('world = 8\naccept_limits = "backward"\ngates = ["delivery", "gradients"]').code == 3


def test_a_routing_file_is_known_by_its_bytes(project):
    trace = project.folder / "my trace.json"
    trace.write_text("[[1]]")
    project.measure(change={("delivery", "skewed"): {"routing": "other.json", "routing_sha256": sha256_of(trace)}})
    rule = 'world = 8\ngates = "delivery"\nrouting = "my trace.json"'
    assert project.verify(rule).code == 0
    trace.write_text("[[2]]")
    said = project.verify(rule, as_json=True)
    assert (said.code, "my trace.json" in commands(said)[0]) == (3, True)


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (lambda folder: (folder / "mine.py").write_text("class Mine: ...\n"), "mine.py has changed"),
        (lambda folder: (folder / "helper.py").write_text("SCALE = 2\n"), "helper.py has changed"),
        (lambda folder: (folder / "helper.py").unlink(), "helper.py is gone"),
        (lambda folder: (folder / "fast.py").touch(), "fast.py is new"),
        (lambda folder: (folder / "helper.abi3.so").touch(), "helper.abi3.so is new"),
    ],
)
def test_changed_code_is_stale(project, edit, why):
    project.measure(seen=[["lookup", "", "helper"], ["lookup", "", "fast"]])
    (project.folder / "unrelated.py").touch()
    assert project.verify().code == 0
    edit(project.folder)
    said = project.verify()
    assert (said.code, f"stale: {why}" in said.text) == (3, True)


@pytest.mark.parametrize("remeasured", [False, True])
def test_a_stale_failure_holds_back_passes_that_never_ran_its_code(project, remeasured):
    (large := project.folder / "large.py").write_text("SCALE = 2\n")
    at_240 = {"geometry": project.receipt().setting.geometry.model_dump() | {"max_tokens": 240}}

    def measure_large(**more):
        project.measure(setting=at_240, seen=[["module", str(large), sha256_of(large), "large"]], **more)

    project.measure()
    measure_large(change={("delivery", "skewed"): FAIL})
    (project.folder / ("helper.py" if remeasured else "large.py")).write_text("SCALE = 2  # a comment\n")
    project.measure()
    said = project.verify(as_json=True)
    assert (said.code, "--gate delivery --routing skewed --tokens 240" in " ".join(*commands(said))) == (3, True)
    assert [project.verify(f"world = 8\n{rule}").code for rule in ("tokens = 24", 'gates = "rerun"')] == [0, 0]
    measure_large(only=lambda mode: mode.routing == "balanced")
    assert project.verify().code == 3
    measure_large(only=lambda mode: mode.routing == "skewed")
    assert project.verify().code == 0


def test_a_stale_failure_on_a_capture_is_mended_by_that_capture(project):
    (extra := project.folder / "extra.py").write_text("A = 1\n")
    project.measure(
        only=lambda mode: (mode.gate.name, mode.routing) == ("delivery", "skewed"),
        change={"delivery": FAIL | {"routing": "step.pt", "routing_sha256": "1" * 64}},
        setting={"capture": {"name": "step.pt", "sha256": "2" * 64, "tokens": 9}},
        seen=[["module", str(extra), sha256_of(extra), "extra"]],
    )
    project.measure()
    extra.write_text("A = 2\n")
    (command,) = commands(project.verify(as_json=True))
    assert command[-2:] == ["--capture", "step.pt"] and "--routing" not in command


def test_a_stale_failure_in_code_that_has_since_passed_at_another_size_is_noted(project):
    project.measure(setting={"geometry": OLMOE}, change={"delivery": FAIL})
    (project.folder / "helper.py").write_text("SCALE = 2\n")
    project.measure()
    said = project.verify()
    assert (said.code, "Note: an earlier version failed at 24 tokens a rank, H=2048" in said.text) == (0, True)


def test_runs_under_other_variables_do_not_add_up(project):
    steered = [["variable", "NCCL_*"]]
    project.measure(8, seen=steered)
    project.measure(16, seen=[*steered, ["variable", "NCCL_P2P_DISABLE", "1"]])
    assert project.verify("").code == 3
    said = project.verify("world = 16")
    assert (said.code, "NCCL_P2P_DISABLE=1" in said.text) == (0, True)
    project.measure(16, seen=[*steered, ["variable", "ASKED_ONLY_HERE"]])
    assert project.verify("").code == 0


def test_another_class_of_the_same_file_is_not_admitted(project):
    project.measure()
    policy = project.policy()
    policy.write_text(policy.read_text().replace(":Mine", ":Other"))
    assert project.call(verify, [project.out], policy).code == 3


def test_libraries_are_checked_where_they_are_installed(project):
    def measure(world, name, version="1.0", digest="1"):
        library = Library(name=name, version=version, sha256=digest * 64)
        code = project.receipt().subject.code.model_copy(update={"libraries": (library,)})
        return project.measure(world, subject={"code": code})

    stale = measure(8, "iniconfig")
    said = project.verify()
    assert (said.code, "iniconfig was 1.0" in said.text) == (3, True)
    stale.unlink()
    measure(8, "gpu_only_library")
    said = project.verify('world = 8\nlibraries = { gpu-only-library = "1.0" }')
    assert (said.code, "not checked here" in said.text) == (0, True)
    assert project.verify('world = 8\nlibraries = { gpu-only-library = "2.0" }').code == 3
    measure(16, "gpu_only_library", digest="2")
    assert project.verify("").code == 3


def test_receipts_verify_in_another_checkout_from_any_folder(project, tmp_path, monkeypatch):
    project.measure()
    project.policy()
    moved = project.folder.rename(tmp_path / "moved here")
    monkeypatch.chdir(tmp_path)
    assert project.call(verify, [moved / "receipts"], moved / "policy.toml").code == 0


def test_a_module_is_not_judged_by_a_copy_outside_the_change(project, tmp_path, monkeypatch):
    project.measure()
    policy = project.policy()
    policy.write_text(policy.read_text().replace("mine.py:", "mine:"))
    monkeypatch.syspath_prepend(project.folder)
    change = shutil.copytree(project.folder, tmp_path / "change")
    assert project.call(verify, [project.out], policy, root=change).code == 0
    (change / "mine.py").unlink()
    assert project.call(verify, [project.out], policy, root=change).code == 2


def test_the_base_branch_judges_the_change_and_never_its_own_copy(project, tmp_path):
    project.measure()
    (project.folder / ".git").mkdir()
    (project.folder / ".ci").mkdir()
    policy = project.folder / ".ci" / "policy.toml"
    policy.write_text('trust = ["../ci.key.pub"]\n[[require]]\nsubject = "../mine.py:Mine"\nworld = 8\n')
    change = shutil.copytree(project.folder, tmp_path / "change")
    assert project.call(verify, [project.out], policy, root=change).code == 0
    (change / "helper.py").write_text("SCALE = 2\n")
    assert project.call(verify, [project.out], policy, root=change).code == 3
    (change / "mine.py").unlink()
    assert project.call(verify, [project.out], policy, root=change).code == 2
    (change / "mine.py").symlink_to(project.folder / "mine.py")
    assert project.call(verify, [project.out], policy, root=change).code == 2


@pytest.mark.parametrize("pin", ['gpu = "NVIDIA H100"', 'wire = "fp8"'])
def test_a_crash_on_import_denies_whatever_gpu_and_wire_are_required(project, pin):
    rule = f'world = 8\ndevice = "cuda"\n{pin}'
    project.measure(setting=H100 | {"wire": "fp8"})
    assert project.verify(rule).code == 0
    crash = {"gate": "load", "routing": "none", "direction": "forward", "cases": 1, "elements": 0, **FAIL}
    project.measure(
        subject={"kind": None}, setting={"device": "cuda", "topology": None, "backend": None}, results=[crash]
    )
    assert project.verify(rule).code == 1


def fail_and_stop_importing(project, world, **how):
    """The file that only the failing code used is still there, so its failure must be measured again."""
    (extra := project.folder / "extra.py").write_text("A = 1\n")
    project.measure(world, seen=[["module", str(extra), sha256_of(extra), "extra"]], **how)
    (project.folder / "helper.py").write_text("SCALE = 2\n")


def test_a_stale_failure_in_a_mode_that_can_only_fail_is_mended_by_running_it(project):
    fail_and_stop_importing(project, 2, change={"subgroups": FAIL})
    moot = next(mode for mode in modes("transport", {}, (), "cpu") if mode.gate.name == "subgroups").moot(2)
    for result, code in (({"reason": "no memory"}, 3), ({"reason": moot, "cases": 0}, 3), ({"reason": moot}, 0)):
        project.measure(2, change={"subgroups": {"verdict": "not_measured", **result}})
        assert project.verify("world = 2").code == code


@pytest.mark.parametrize("limits", [{"max_tokens": 24}, {"worlds": [8, 16]}])
def test_a_new_limit_clears_a_stale_failure_past_it_only_for_the_same_options(project, limits):
    at_240 = {"geometry": project.receipt().setting.geometry.model_dump() | {"max_tokens": 240}}
    fail_and_stop_importing(project, 4, setting=at_240, change={"delivery": FAIL})
    for options, code in (({"small": True}, 3), ({}, 0)):
        for world in (8, 16):
            project.measure(world)
            project.measure(world, subject={"limits": limits, "options": options})
        assert project.verify("").code == code
