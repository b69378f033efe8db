"""torchao's emulated MXFP8, against docs/results.md. It runs in this process, to import it once."""

import os
import sys
from pathlib import Path

import pytest

from epgate.subjects.adapters.torchao_mxfp8 import EmulatedMxfp8
from epgate.subjects.protocols import Geometry
from tests.routing.in_process import failures

pytestmark = pytest.mark.skipif("EPGATE_THIRD_PARTY" not in os.environ, reason="run by .ci/adapters")

GEOMETRY = Geometry(128, 8, 2, 32, 24, format="mxfp8")


@pytest.fixture(scope="module", autouse=True)
def torchao():
    """It has a folder of its own, since transformers would import it in every rank of the other tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(sys.prefix, "torchao"))
        import torchao.prototype.mx_formats.mx_tensor

        yield torchao
    for name in [name for name in sys.modules if name.partition(".")[0] == "torchao"]:
        del sys.modules[name]


class Floor(EmulatedMxfp8):
    def __init__(self, geometry, device):
        super().__init__(geometry, device, scaling="floor")


def test_it_passes():
    assert failures(EmulatedMxfp8, GEOMETRY, "forward", "activation", "codes", "promotion", "payload") == {}


def test_the_floor_rule_saturates(torchao):
    import torch

    assert "factor of 0.933" in failures(Floor, GEOMETRY, "codes")["codes", "balanced"]
    mx, block = torchao.prototype.mx_formats.mx_tensor, torch.full((1, 32), 240, dtype=torch.bfloat16)
    for mode, value in (("floor", 224), ("rceil", 240)):
        stored = mx.MXTensor.to_mx(block, torch.float8_e4m3fn, 32, mx.ScaleCalculationMode(mode))
        assert stored.dequantize(torch.bfloat16)[0, 0] == value
