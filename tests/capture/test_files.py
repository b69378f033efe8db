"""Captures and checkpoints as people save them give the same tensors, or a message that names the cause."""

import hashlib
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from epgate.gates.inputs.held import Held
from epgate.harness.errors import UsageError
from epgate.harness.inputs.routing_file import read_routing
from epgate.subjects.faults.blocks import PlainBlock
from epgate.subjects.faults.experts_sound import Loop
from epgate.subjects.faults.forms_sound import AnyForm
from epgate.subjects.faults.routers import PlainRouter
from epgate.subjects.faults.transports import Transport
from epgate.subjects.faults.wgrad import WgradLoop

TOKENS = ("x", "expert_ids", "weights")


def tokens_of(tensors):
    return {name: tensors[name] for name in TOKENS}


def assert_given(plan, tensors, names=TOKENS):
    held = Held(plan.modes[0].cases[0].params["files"])
    for name in names:
        got = held[name] if name in held else torch.stack([held[f"{name}.{e}"] for e in range(plan.geometry.experts)])
        assert torch.equal(got, tensors[name]), name


def by_expert(tensors, names, prefix):
    parts = (*tensors["w_gate_up"].chunk(len(names) - 1, dim=1), tensors["w_down"])
    return {
        f"{prefix}experts.{e}.{name}.weight": one
        for name, stack in zip(names, parts, strict=True)
        for e, one in enumerate(stack)
    }


def interleaved(halves):
    return torch.stack(halves.chunk(2, dim=1), dim=2).flatten(1, 2)


LAYOUTS = {
    "qwen3_moe": lambda t, at: by_expert(t, ("gate_proj", "up_proj", "down_proj"), f"model.layers.{at}.mlp."),
    "mixtral": lambda t, at: by_expert(t, ("w1", "w3", "w2"), f"model.layers.{at}.block_sparse_moe."),
    "nemotron_h": lambda t, at: by_expert(t, ("up_proj", "down_proj"), f"backbone.layers.{at}.mixer."),
    "qwen3_5_moe": lambda t, at: {
        f"model.language_model.layers.{at}.mlp.experts.gate_up_proj": t["w_gate_up"],
        f"model.language_model.layers.{at}.mlp.experts.down_proj": t["w_down"],
        f"mtp.layers.{at}.mlp.experts.down_proj": -t["w_down"],
    },
    "granitemoe": lambda t, at: {
        f"model.layers.{at}.block_sparse_moe.input_linear.weight": t["w_gate_up"],
        f"model.layers.{at}.block_sparse_moe.output_linear.weight": t["w_down"],
    },
    "llama4": lambda t, at: {
        f"language_model.model.layers.{at}.feed_forward.experts.gate_up_proj": t["w_gate_up"].mT,
        f"language_model.model.layers.{at}.feed_forward.experts.down_proj": t["w_down"].mT,
    },
    "gpt_oss": lambda t, at: {
        f"model.layers.{at}.mlp.experts.gate_up_proj": interleaved(t["w_gate_up"]).mT,
        f"model.layers.{at}.mlp.experts.gate_up_proj_bias": interleaved(t["b_gate_up"]),
        f"model.layers.{at}.mlp.experts.down_proj": t["w_down"].mT,
        f"model.layers.{at}.mlp.experts.down_proj_bias": t["b_down"],
    },
}


@pytest.fixture
def checkpoint(tmp_path):
    """A folder with a file for each layer, and an index."""

    def write(model, layers):
        (folder := tmp_path / "checkpoint").mkdir()
        (folder / "config.json").write_text(Path(model).read_text())
        for at, named in enumerate(layers):
            copies = {name: one.clone(memory_format=torch.contiguous_format) for name, one in named.items()}
            save_file(copies, folder / f"model-{at}.safetensors")
        files = {name: f"model-{at}.safetensors" for at, named in enumerate(layers) for name in named}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        return str(folder)

    return write


@pytest.mark.parametrize("intermediate", [16, 32], ids=["2I = H", "I = H"])
@pytest.mark.parametrize("family", LAYOUTS)
def test_each_familys_checkpoint_gives_the_chosen_layer(planned, real_run, config, checkpoint, family, intermediate):
    more = {"mlp_hidden_act": "relu2"} if family == "nemotron_h" else {}
    model = config(family, hidden=32, experts=12, intermediate=intermediate, **more)
    layers = [real_run(model, 4, seed) for seed in range(2)]
    folder = checkpoint(model, [LAYOUTS[family](tensors, at) for tensors, at in zip(layers, (1, 11), strict=True)])
    Path(folder, "model-0.safetensors").unlink()
    (plan,) = planned(AnyForm, tokens_of(layers[0]), checkpoint=folder, layer=11)
    assert_given(
        plan, layers[1], [name for name in ("w_gate_up", "w_down", "b_gate_up", "b_down") if name in layers[1]]
    )
    assert (plan.capture.weights, plan.capture.checkpoint, plan.capture.layer) == ("checkpoint", "checkpoint", 11)


def test_the_layer_comes_from_the_file_and_the_weights_from_the_models_folder(planned, real_run, config, checkpoint):
    layers = [real_run(seed=seed) for seed in range(2)]
    folder = checkpoint(config(), [LAYOUTS["qwen3_moe"](tensors, at) for at, tensors in enumerate(layers)])
    plans = [planned(Loop, tokens_of(layers[0]) | {"layer": at}, model=folder)[0] for at in range(2)]
    assert_given(plans[1], layers[1], ["w_down"])
    assert plans[0].capture.weights_sha256 != plans[1].capture.weights_sha256
    for layer, message in ((None, "layers 0, 1: choose one with --layer"), (5, "layer 5 is not among them")):
        with pytest.raises(UsageError, match=message):
            planned(Loop, tokens_of(layers[0]), checkpoint=folder, layer=layer)
    Path(folder, "model-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UsageError, match=r"model-1.safetensors: this is a Git LFS pointer"):
        planned(Loop, tokens_of(layers[0]), checkpoint=folder, layer=1)


def test_other_names_types_and_axes_read_the_same(planned, real_run, tmp_path):
    tensors = real_run()
    other = {
        "hidden_states": tensors["x"].float().view(4, 12, -1).requires_grad_(),
        "topk_ids": tensors["expert_ids"].int().T.contiguous().T,
        "topk_weights": tensors["weights"].double(),
        "block": {
            "experts.gate_up_proj": torch.nn.Parameter(tensors["w_gate_up"]),
            "experts.down_proj": tensors["w_down"],
        },
        "note": "step 12",
    }
    torch.save(other, tmp_path / "OLD.PTH", _use_new_zipfile_serialization=False)
    save_file(tensors, tmp_path / "run.safetensors")
    for source in (other, tmp_path / "OLD.PTH", tmp_path / "run.safetensors"):
        (plan,) = planned(Loop, source)
        assert_given(plan, tensors, (*TOKENS, "w_gate_up", "w_down"))
        assert tuple(plan.geometry.sizes.values()) == (96, 16, 4, 40, 48)
        assert ("rounded to BF16: x" in plan.modes[0].notes[0]) == (source != tmp_path / "run.safetensors")
    assert plan.capture.sha256 == hashlib.sha256(source.read_bytes()).hexdigest() != plan.modes[0].routing_sha256


def test_what_is_not_the_real_runs_is_said(planned, real_run):
    (plan,) = planned(Loop, tokens_of(real_run()), tokens=[20])
    assert plan.capture.weights == "seeded" and [case.label for case in plan.modes[0].cases][-1] == "tokens 40 to 47"
    assert all(words in plan.modes[0].notes[0] for words in ("cut into 3 calls", "random ones", "E is taken from"))


def changed(name, change):
    return lambda tensors: tensors | {name: change(tensors[name].clone())}


def without(*names):
    return lambda tensors: {name: value for name, value in tensors.items() if name not in names}


@pytest.mark.parametrize(
    ("subject", "spoil", "message"),
    [
        (Loop, without("x"), "Give a file of ids alone to --routing"),
        (Transport, without("weights"), "needs weights"),
        (Loop, without("w_down"), "without the experts' other weight"),
        (Loop, changed("x", lambda x: x[1:]), "T is 48, but by x it is 47"),
        (Loop, changed("x", lambda x: x[:0]), "no empty axis"),
        (Loop, changed("x", lambda x: x.to(torch.float8_e4m3fn)), "before any quantisation"),
        (Loop, changed("x", lambda x: [x, x]), "x is a list"),
        (Loop, changed("x", lambda x: x.to_sparse()), "sparse"),
        (Loop, changed("x", lambda x: x[:1, :1].expand(2**20, 2**20)), "far more values"),
        (Loop, changed("expert_ids", lambda ids: ids + 1), "expert id 16 is past the 16 experts"),
        (Loop, changed("expert_ids", lambda ids: ids - 2), "is negative"),
        (Loop, changed("expert_ids", lambda ids: ids * 0), "token 0: expert id 0 is chosen twice"),
        (Loop, changed("expert_ids", lambda ids: ids * 0 - 1), "no token reaches an expert"),
        (Loop, changed("expert_ids", lambda ids: ids.float()), "must be integers"),
        (Loop, changed("weights", lambda weights: weights / 0), "NaN or infinity at token 0"),
        (Loop, changed("w_down", lambda down: down.mT), r"must be \[2I,H\], gate first, and \[H,I\]"),
        (Loop, changed("w_down", lambda down: down[1:]), "differ in their number of experts"),
        (Loop, changed("w_down", lambda down: down / 0), "w_down holds NaN or infinity for expert 0"),
        (Loop, lambda tensors: tensors | {"hidden_states": tensors["x"]}, "both x and hidden_states"),
        (Loop, lambda tensors: tensors | {"num_experts": 64}, "E is 64 in the file's num_experts, but 16"),
        (Loop, lambda tensors: tensors | {"layer": "third"}, "layer must be a whole number"),
        (PlainRouter, without(), "give the --model"),
        (WgradLoop, without(), "--capture is for the kinds"),
    ],
)
def test_a_bad_capture_is_refused_with_its_cause(planned, real_run, subject, spoil, message):
    with pytest.raises(UsageError, match=message):
        planned(subject, spoil(real_run()))


def test_a_capture_must_have_what_the_model_has(planned, real_run, config):
    for subject, tensors, model, message in (
        (Loop, real_run(), "qwen3-30b", "H is 96 in the file, but 2048 in the model"),
        (AnyForm, real_run(), config("gpt_oss"), "a gate or biases"),
        (PlainBlock, tokens_of(real_run()), config(), "give the --checkpoint"),
        (PlainBlock, without("w_router")(real_run()), config(), "no tensor w_router or gate.weight"),
        (PlainRouter, real_run(), config("minimax_m2"), "no tensor router_bias"),
    ):
        with pytest.raises(UsageError, match=message):
            planned(subject, tensors, model=model)


@pytest.mark.parametrize(("suffix", "other"), [(".pt", ".safetensors"), (".safetensors", ".pt")])
def test_a_damaged_file_is_refused_by_name(planned, real_run, tmp_path, suffix, other):
    (save_file if suffix == ".safetensors" else torch.save)(tokens_of(real_run()), whole := tmp_path / f"whole{suffix}")
    data = whole.read_bytes()
    for name, content in (
        (f"cut{suffix}", data[:-99]),
        (f"empty{suffix}", b""),
        ("run.npz", data),
        (f"a{other}", b"{}"),
    ):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UsageError, match=name):
            planned(Loop, tmp_path / name)


def test_no_code_in_a_capture_runs(planned, tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "bare.pt").write_bytes(pickle.dumps({"x": Payload()}))
    for source in ({"x": Payload()}, tmp_path / "bare.pt"):
        with pytest.raises(UsageError, match="could run code"):
            planned(Loop, source)
    assert not (tmp_path / "ran").exists()


def test_a_dump_that_is_given_as_a_routing_names_the_option_for_its_x(real_run, tmp_path):
    for name, tensors in (("all.pt", real_run()), ("ids.pt", {"topk_ids": real_run()["expert_ids"]})):
        torch.save(tensors, tmp_path / name)
        _, note = read_routing(tmp_path / name, 16, 4).draws(24, 8)
        assert ("Only its ids are used" in note and "--capture" in note) == (name == "all.pt")
