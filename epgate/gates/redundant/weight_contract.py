"""Are all weights refused but plain BF16 SwiGLU experts in canonical [Gate, Up] storage, on their home rank?"""

from collections.abc import Iterator
from functools import partial

import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.sizes import oblong
from epgate.gates.redundant.calls import RedundantCall, exact_batch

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


def cases(builder: CaseBuilder) -> Iterator[Case]:
    yield builder.case("wrong weights", None, oblong(builder, 24))


def run(context: RankContext) -> None:
    call = RedundantCall(Instance(context), exact_batch(context.spec))
    subject, gate_up, down = call.subject, call.layer.w_gate_up, call.layer.w_down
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
        context.refuses("setup", f"loading {what}", subject.load, w_gate_up=w_gate_up, w_down=w_down)
    for name, value in TRAITS:
        load = partial(subject.load, **{name: value})
        context.refuses("setup", f"loading with {name}={value!r}", load, w_gate_up=gate_up, w_down=down)
    call.run()  # a refusal leaves loaded layers usable
