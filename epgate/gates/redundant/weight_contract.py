"""Are all weights refused but plain BF16 SwiGLU experts in canonical [Gate, Up] storage, on their home rank?"""

from collections.abc import Iterator
from functools import partial

import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.redundant.flights import Whole
from epgate.gates.redundant.inputs import sized, wired, wired_batch
from epgate.gates.redundant.loaded import Loaded

# A `load` without these keywords refuses them as it is: Python raises TypeError.
TRAITS = (
    ("quantization", "fp8"),
    ("fused_shared_experts", 1),
    ("bias", True),
    ("activation", "gelu"),
    ("layout", "up_gate"),
    ("layout", "triton"),
    ("layout", "flashinfer_trtllm"),
    ("ownership", "mixed"),
    ("ownership", "ktep"),
)


def cases(setting: CaseBuilder) -> Iterator[Case]:
    case = sized(setting, "wrong weights")
    hidden, intermediate = case.geometry.hidden, case.geometry.intermediate
    # Equal sizes would hide a transpose.
    square = hidden in (intermediate, 2 * intermediate)
    yield sized(setting, case.label, sizes={"hidden": setting.width(3 * hidden)}) if square else case


def run(trial: RankContext) -> None:
    subject, experts = trial.open(), wired(trial.scene)
    loaded = Loaded(trial, subject, experts.weights)
    gate_up, down = loaded.w_gate_up, loaded.w_down
    wrong = {
        "w_gate_up in FP16": (gate_up.half(), down),
        "w_down in FP32": (gate_up, down.float()),
        "FP8 weights": (gate_up.to(torch.float8_e4m3fn), down.to(torch.float8_e4m3fn)),
        "int8 weights": (gate_up.to(torch.int8), down.to(torch.int8)),
        "one expert more, as a fused shared expert adds": tuple(torch.cat([w, w[:1]]) for w in (gate_up, down)),
        "one expert fewer, as mixed ownership leaves": (gate_up[1:], down[1:]),
        "weights with no gate half": (gate_up.chunk(2, dim=1)[1].contiguous(), down),
    }
    for name, weight in (("w_gate_up", gate_up), ("w_down", down)):
        if weight.shape[1] != weight.shape[2]:
            wrong[f"{name} transposed"] = tuple(w.mT.contiguous() if w is weight else w for w in (gate_up, down))
    for what, (w_gate_up, w_down) in wrong.items():
        trial.refuses("setup", f"loading {what}", subject.load, w_gate_up=w_gate_up, w_down=w_down)
    for name, value in TRAITS:
        load = partial(subject.load, **{name: value})
        trial.refuses("setup", f"loading with {name}={value!r}", load, w_gate_up=gate_up, w_down=down)
    Whole(loaded, wired_batch(trial.scene, experts)).combine()  # a refusal leaves loaded layers usable
