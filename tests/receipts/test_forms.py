"""Evidence for one form of experts admits no other."""

import pytest

import epgate
from epgate.harness.inputs.expert_form import recorded
from epgate.harness.inputs.models import PRESETS
from epgate.subjects.protocols import Geometry

V4 = PRESETS["deepseek-v4-flash"]
CLAMPED = recorded(V4.form).model_dump()
RULE = 'model = "deepseek-v4-flash"\ngates = "forward"\n'


def measured(project, kind="experts", format_1=False, change=None, **form):
    setting = {"geometry": V4.geometry(24).sizes | form}
    write = project.measure_in_format_1 if format_1 else project.measure
    write(1 if kind == "experts" else 8, subject={"kind": kind}, setting=setting, change=change)


@pytest.mark.parametrize("format_1", [False, True])
def test_plain_swiglu_satisfies_a_clamped_model_only_by_name(project, format_1):
    measured(project, format_1=format_1)
    said = project.verify(RULE)
    assert said.code != 0
    assert "not swiglu-clamp (limit 10)" in " ".join(said.text.split())
    assert project.verify(RULE + 'activation = "swiglu"').code == 0


def test_the_models_form_satisfies_it_and_no_other_name(project):
    measured(project, form=CLAMPED)
    assert project.verify(RULE).code == 0
    assert project.verify(RULE + 'activation = "swiglu-clamp"').code == 0
    assert project.verify('gates = "forward"\nactivation = "swiglu-clamp"').code == 0
    said = project.verify(RULE + 'activation = "swiglu"', as_json=True)
    assert said.code != 0
    assert "--activation swiglu" in said.text


@pytest.mark.parametrize("other", [{"limit": 7.0}, {"bias": True}, {"weight_on_input": True}])
def test_each_part_of_the_form_counts(project, other):
    measured(project, form=CLAMPED | other)
    assert project.verify(RULE).code != 0


def test_forms_do_not_add_up(project):
    measured(project, change={("forward", "skewed"): {"verdict": "not_measured"}})
    measured(project, form=CLAMPED, change={("forward", "balanced"): {"verdict": "not_measured"}})
    assert project.verify('gates = "forward"').code != 0


def test_any_format_will_do_unless_one_is_named(project):
    measured(project, form=CLAMPED)
    assert project.verify(RULE + 'format = "bf16"').code == 0
    said = project.verify(RULE + 'format = "mxfp4-fp8"', as_json=True)
    assert said.code != 0
    assert "--format mxfp4-fp8" in said.text
    assert "did you mean 'bf16'" in project.verify(RULE + 'format = "bf-16"').text


def test_a_transport_has_no_form(project):
    measured(project, kind="transport")
    assert project.verify('model = "deepseek-v4-flash"\nworld = 8').code == 0


def guard(project, rule, **mode):
    policy = project.policy(rule)
    mode = {"device": "cpu", "tokens": 24, "backward": False} | mode
    epgate.require_admitted("mine.py:Mine", policy=policy, receipts=project.out, **mode)


def test_the_guard_holds_to_the_form_that_the_policy_left_open(project):
    measured(project)
    rule = 'gates = "forward"'
    guard(project, rule, model=V4.name, activation="swiglu")
    guard(project, rule, geometry=Geometry(*V4.shape, 24))
    for mode in (
        {"model": V4.name},
        {"model": V4.name, "activation": "swiglu", "format": "int4"},
        {"geometry": Geometry(*V4.shape, 24, V4.form.activation)},
        {"geometry": Geometry(*V4.shape, 24, format="int4")},
        {"geometry": V4.geometry(24).sizes | {"bias": True}},
        {"geometry": V4.geometry(24).sizes | {"activation": "geglu"}},
    ):
        with pytest.raises(epgate.NotAdmitted):
            guard(project, rule, **mode)


def test_a_guard_and_a_policy_must_name_the_same_form(project):
    measured(project)
    measured(project, form=CLAMPED)
    guard(project, RULE, model=V4.name)
    for rule, mode in ((RULE, {"activation": "swiglu"}), (RULE + 'activation = "swiglu"', {})):
        with pytest.raises(epgate.NotAdmitted, match="covers this mode"):
            guard(project, rule, model=V4.name, **mode)


@pytest.mark.parametrize("other", [{"form": CLAMPED}, {"format": "int4"}])
def test_bytes_are_compared_between_worlds_only_in_one_form(project, other):
    def measure(world, digest, form):
        change = {"invariance": {"invariants": {"one pool": digest * 64}}}
        project.measure(
            world, subject={"kind": "layer"}, setting={"geometry": V4.geometry(24).sizes | form}, change=change
        )

    for world in (8, 16):
        measure(world, "1", {})
        measure(world, "2", other)
    assert project.verify("").code == 0
    measure(16, "3", other)
    assert project.verify("").code == 1
