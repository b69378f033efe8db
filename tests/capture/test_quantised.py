"""A quantised checkpoint reaches the subject as its own bytes, or as the values that they stand for."""

import numpy as np
import pytest
import torch

from epgate.gates.experts.form import shapes
from epgate.gates.inputs.held import Held
from epgate.gates.quantised.encoding import Calibrated
from epgate.harness.errors import UsageError
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.subjects.faults.experts_sound import Loop
from epgate.subjects.faults.quantised_sound import AnyFormat
from epgate.subjects.protocols import Geometry

TOKENS = ("x", "expert_ids", "weights")
# The names of a projection's codes, scales and global scale, with how each is stored.
SAME = torch.clone
CHECKPOINTS = [
    ("fp8-block", {"weight": SAME, "weight_scale_inv": SAME}),
    ("fp8-channel", {"weight": SAME, "weight_scale": torch.flatten}),
    ("mxfp8", {"weight": SAME, "weight_scale": SAME}),
    ("mxfp4", {"weight_packed": SAME, "weight_scale": SAME}),
    ("mxfp4-fp8", {"weight": lambda t: t.view(torch.int8), "scale": lambda t: t.view(torch.float8_e8m0fnu)}),
    ("int4", {"weight_packed": SAME, "weight_scale": SAME}),
    ("nvfp4", {"weight": SAME, "weight_scale": SAME, "weight_scale_2": SAME}),
    ("nvfp4", {"weight_packed": SAME, "weight_scale": SAME, "weight_global_scale": torch.reciprocal}),
]


@pytest.fixture
def run(real_run, config):
    return real_run(config(hidden=256, intermediate=128, experts=3, top_k=2), tokens=12)


def stored_in(format, tensors):
    geometry = Geometry(256, 3, 2, 128, 12, format=format)
    return Calibrated()(lambda *_: [tensors[name] for name in shapes(geometry)], geometry, np.arange(3), None)


def checkpoint_of(format, names, tensors):
    found, (first, down) = {name: tensors[name] for name in TOKENS}, stored_in(format, tensors)
    for (name, store), both, last in zip(names.items(), first, down, strict=False):
        for expert in range(3):
            for part, one in zip(("gate", "up", "down"), (*both[expert].chunk(2), last[expert]), strict=True):
                found[f"experts.{expert}.{part}_proj.{name}"] = store(one)
    return found


def given(plan, name):
    held = Held(plan.modes[0].cases[0].params["files"])
    return torch.stack([held[f"{name}.{expert}"] for expert in range(3)])


@pytest.mark.parametrize(("format", "names"), CHECKPOINTS)
def test_its_bytes_are_given_and_a_sound_subject_passes(planned, judged, run, format, names):
    file, stored = checkpoint_of(format, names, run), stored_in(format, run)
    subject = type("Mine", (AnyFormat,), {"formats": (format,), "activations": ("swiglu",), "features": ()})
    (plan,), (plain,) = planned(subject, file), planned(Loop, file)
    assert (plan.geometry.format, plain.geometry.format) == (format, "bf16")
    assert "turned" not in plan.modes[0].notes[0] and "into bf16" in plain.modes[0].notes[0]
    for name, parts in zip(("gate_up", "down"), stored, strict=True):
        for letter, part in zip("ws", parts, strict=False):
            assert torch.equal(given(plan, f"{letter}_{name}").view(torch.uint8), part.view(torch.uint8))
        values = QUANTISED_FORMATS[format].decode(parts)
        torch.testing.assert_close(given(plain, f"w_{name}").double(), values, rtol=2**-8, atol=0)
    assert not judged(subject, file)


def test_gpt_oss_blocks_come_in_halves(planned, run):
    file, stored = {name: run[name] for name in TOKENS}, stored_in("mxfp4", run)
    for name, (codes, scales, _) in zip(("gate_up", "down"), stored, strict=True):
        order = torch.arange(256).view(2, -1).T.flatten() if name == "gate_up" else torch.arange(256)
        parts = {"blocks": codes.unflatten(2, (-1, 16)), "scales": scales, "bias": scales[:, :, 0].bfloat16()}
        file |= {f"experts.{name}_proj_{part}": one[:, order] for part, one in parts.items()}
    (plan, *_) = planned(AnyFormat, file, formats=["mxfp4"], activations=["swiglu-oai"])
    assert torch.equal(given(plan, "w_gate_up"), stored[0].codes) and torch.equal(
        given(plan, "s_down"), stored[1].scales
    )
    assert torch.equal(given(plan, "b_gate_up"), stored[0].scales[:, :, 0].bfloat16())


@pytest.mark.parametrize("with_weights", [True, False])
def test_bf16_weights_are_quantised_for_a_subject_that_needs_it(judged, run, config, with_weights):
    class Sound(AnyFormat):
        formats, activations, features = ("fp8-block",), ("swiglu",), ()

    class OneScaleTooLarge(Sound):
        def forward(self, *given, s_down, **more):
            return super().forward(*given, s_down=s_down * torch.tensor([[1.0], [2.0]]), **more)

    file = run if with_weights else {name: run[name] for name in TOKENS}
    model = config(hidden=256, intermediate=128, experts=3, top_k=2)
    assert not judged(Sound, file, model=model) and judged(OneScaleTooLarge, file, model=model)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"weight": SAME}, "its scales are missing"),
        ({"weight": SAME, "weight_scale": lambda t: t.repeat(3, 1)}, "no format that epgate knows"),
        ({"weight": SAME, "weight_scale": lambda t: t / 0}, "NaN or infinity"),
        ({"qweight": SAME, "scales": SAME}, "no weights in a form that epgate knows"),
    ],
)
def test_what_cannot_be_decoded_is_refused(planned, run, names, message):
    with pytest.raises(UsageError, match=message):
        planned(Loop, checkpoint_of("fp8-block", names, run))
