import pytest
import torch

from epgate.subjects.protocols import REFUSALS, Geometry
from epgate.subjects.redundant.contract import Traits, check_settings, check_weights

# H = 2I, so only its strides show a transposed w_gate_up.
GEOMETRY = Geometry(hidden=8, experts=4, top_k=2, intermediate=4, max_tokens=3)
GATE_UP, DOWN = torch.zeros(2, 8, 8, dtype=torch.bfloat16), torch.zeros(2, 8, 4, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"quantization": "awq"}, r"quantised experts \(awq\)"),
        ({"w_down": DOWN.to(torch.float8_e4m3fn)}, "quantised.*w_down is torch.float8_e4m3fn"),
        ({"w_gate_up": GATE_UP.to(torch.int32)}, "quantised.*int32"),
        ({"w_gate_up": GATE_UP.half()}, "float16: only BF16"),
        ({"fused_shared_experts": 1}, "fused shared experts"),
        ({"bias": True}, "expert bias"),
        ({"bias": torch.zeros(2, 8)}, "expert bias"),
        ({"activation": "gelu"}, "activation 'gelu'"),
        ({"layout": "triton"}, "Triton"),
        ({"layout": "flashinfer_trtllm"}, "FlashInfer TRTLLM"),
        ({"layout": "up_gate"}, "CUTLASS"),
        ({"layout": "aiter"}, "'aiter' is not canonical"),
        ({"w_gate_up": GATE_UP.mT}, "strides"),
        ({"w_down": DOWN.mT.contiguous()}, r"w_down has shape \[2, 4, 8\]"),
        ({"ownership": "mixed"}, "another device"),
        ({"ownership": "ktep"}, "KTEP"),
        ({"w_down": DOWN.to("meta")}, "mixed ownership"),
        ({"w_down": None}, "w_down is NoneType"),
    ],
)
def test_each_refusal_names_its_cause(change, cause):
    check_weights(GATE_UP, DOWN, Traits(), GEOMETRY, 2, DOWN.device)
    traits = {"w_gate_up": GATE_UP, "w_down": DOWN, **change}
    with pytest.raises(REFUSALS, match=cause):
        check_weights(traits.pop("w_gate_up"), traits.pop("w_down"), Traits(**traits), GEOMETRY, 2, DOWN.device)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("eplb", "EPLB"), ("two_batch_overlap", "second batch"), ("bf16_dispatch", "no setting of this transport")],
)
def test_other_settings_are_refused(name, cause):
    check_settings({"eplb": False})
    with pytest.raises(REFUSALS, match=cause):
        check_settings({name: True})
