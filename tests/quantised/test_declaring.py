"""What a subject declares of a format, and what a run, a policy and the guard make of it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import epgate
from epgate.gates.core.catalogue import modes
from epgate.harness.errors import UsageError
from epgate.harness.ranks.conformance import declaration_of
from epgate.harness.run.forms import in_each_form, unmeasurable
from epgate.harness.run.request import Request
from epgate.subjects.faults.quantised_sound import AnyFormat
from epgate.subjects.protocols import Geometry


def declared(**attributes):
    return declaration_of(type("Mine", (AnyFormat,), {"formats": ("bf16", "fp8-channel", "int4"), **attributes}), {})


def open_gates(one):
    return {
        mode.gate.name for mode in modes(one.kind, one.limits.model_dump(), one.features, "cpu") if not mode.barred_by
    }


def test_limits_go_by_format():
    own = {"fp8-channel": {"promotion_interval": False}, "int4": {"deterministic": False}}
    subject = declared(limits={"width_multiple": 24}, format_limits=own)
    plain, channel, int4 = (subject.in_format(name) for name in subject.formats)
    assert plain.limits == subject.limits and open_gates(plain) >= {"gradients", "invariance"}
    assert (int4.limits.width_multiple, int4.limits.intermediate_multiple) == (96, 32)
    assert open_gates(channel) - open_gates(plain) == {"codes"}
    assert open_gates(int4) - open_gates(plain) == {"codes", "promotion"}
    assert open_gates(int4).isdisjoint({"gradients", "microbatches", "rerun", "invariance"})
    assert int4.in_format("int4") == int4


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"format_limits": {"mxfp4": {}}}, "'mxfp4' is not among the declared formats"),
        ({"format_limits": {"int4": {"width": 3}}}, "format_limits.* is no limit"),
        ({"limits": {"promotion_interval": 100}}, "promotion_interval is 100: .*multiple of 32"),
        ({"limits": {"promotion_interval": True}}, "promotion_interval.* is True"),
        ({"forward": lambda self, x, ids, weights, first, down: x, "features": ()}, "s_gate_up="),
    ],
)
def test_a_bad_declaration_is_refused_by_name(attributes, words):
    with pytest.raises(UsageError, match=words):
        declared(**attributes)


def test_a_width_that_a_format_cannot_hold():
    geometry, subject = Geometry(128, 8, 2, 48, 4), declared(activations=("swiglu",), features=())
    with pytest.raises(UsageError, match="int4 cannot hold I = 48: its widths are multiples of 32"):
        in_each_form(geometry, subject, None, Request(formats=["int4"]))
    assert [bool(unmeasurable(one, subject)) for one in in_each_form(geometry, subject, None, Request())] == [0, 0, 1]


@pytest.mark.slow
def test_evidence_for_one_format_admits_no_other_and_no_backward_pass(tmp_path, monkeypatch):
    def command(*words):
        script = Path(__file__).parents[2] / "run_gates.py"
        return subprocess.run([sys.executable, script, *words], cwd=tmp_path, capture_output=True, text=True)

    def policy(rule):
        (tmp_path / "policy.toml").write_text(
            'trust = [".epgate/local.key.pub"]\n[[require]]\nsubject = "mine.py:Mine"\ndevice = "cpu"\n'
            f'gates = ["promotion"]\naccept_limits = ["batch_invariant", "world_invariant"]\n{rule}'
        )
        return "policy.toml"

    (tmp_path / "mine.py").write_text(
        "from epgate.subjects.faults.quantised_sound import AnyFormat\n"
        "class Mine(AnyFormat):\n    activations, formats, features = ('swiglu',), ('bf16', 'int4', 'nvfp4'), ()\n"
    )
    done = command("run", "--subject", "mine.py:Mine", "--format", "int4", "--gate", "promotion", "--out", "out")
    assert done.returncode == 0, done.stdout + done.stderr
    monkeypatch.chdir(tmp_path)
    geometry = Geometry(128, 64, 8, 32, 24, format="int4")

    def guard(rule="", **mode):
        mode = {"geometry": geometry, "device": "cpu", "backward": False, "inactive_slots": False, **mode}
        epgate.require_admitted("mine.py:Mine", policy=policy(rule), receipts="out", **mode)

    guard()
    guard('format = "int4"')
    for other in ("nvfp4", "bf16"):
        with pytest.raises(epgate.NotAdmitted):
            guard(geometry=replace(geometry, format=other))
        with pytest.raises(epgate.NotAdmitted):
            guard(f'format = "{other}"')
    with pytest.raises(epgate.NotAdmitted, match="backward=True"):
        guard(backward=True)
