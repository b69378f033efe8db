"""Our reading of each format's bytes, against the readers of transformers and compressed-tensors."""

import os

import numpy as np
import pytest
import torch

from epgate.gates.core.case import Case, InputSpec, RoutingSample
from epgate.gates.core.driver import batch_of
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.formats.layout import Stored
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

pytestmark = pytest.mark.skipif("EPGATE_THIRD_PARTY" not in os.environ, reason="run by .ci/adapters")


def down_weights(name, hidden=256, intermediate=384):
    """Four experts' as the gate `codes` stores them, and our reading of those."""
    geometry = Geometry(hidden, 4, 2, intermediate, 4, format=name)
    spec = InputSpec(Case("", geometry, RoutingSample("balanced")), 1, 0, Declaration(kind="experts"))
    batch = batch_of(spec, "every code")
    _, stored = batch.encoding(batch.experts, geometry, np.arange(4), torch.device("cpu"))
    return stored, QUANTISED_FORMATS[name].decode(stored)


def test_transformers_reads_ragged_blocks_of_fp8_alike():
    from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight

    stored, ours = down_weights("fp8-block", 200, 300)
    assert torch.equal(_dequantize_fp8_weight(stored.codes, stored.scales, [128, 128], torch.float64), ours)


@pytest.mark.parametrize("name", ["fp8-block", "fp8-channel", "mxfp8", "mxfp4-fp8"])
def test_transformers_loads_fp8_checkpoints_alike(name):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    stored, ours = down_weights(name)
    codes = stored.codes.view(torch.int8) if name == "mxfp4-fp8" else stored.codes
    scales = stored.scales.view(torch.float8_e8m0fnu) if name.startswith("mx") else stored.scales
    assert torch.equal(Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32), ours.float())


def test_transformers_reads_gpt_oss_alike():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, ours = down_weights("mxfp4")
    theirs = convert_moe_packed_tensors(stored.codes.unflatten(2, (-1, 16)), stored.scales, dtype=torch.float32)
    assert torch.equal(theirs.mT, ours.float())


@pytest.mark.parametrize(
    ("name", "preset", "layout"),
    [
        ("fp8-block", "FP8_BLOCK", "float-quantized"),
        ("fp8-channel", "FP8_DYNAMIC", "float-quantized"),
        ("mxfp8", "MXFP8", "mxfp8-quantized"),
        ("mxfp4", "MXFP4A16", "mxfp4-pack-quantized"),
        ("int4", "W4A16", "pack-quantized"),
        ("nvfp4", "NVFP4A16", "nvfp4-pack-quantized"),
    ],
)
def test_compressed_tensors_reads_alike(name, preset, layout):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme, (stored, ours) = preset_name_to_scheme(preset, ["Linear"]), down_weights(name)
    if name == "int4":
        scheme.weights.group_size = 32
    for expert, due in enumerate(ours):
        one = Stored(*(part if part is None else part[expert] for part in stored))
        state = {"weight_packed" if "pack" in layout else "weight": one.codes, "weight_scale": one.scales}
        state["weight_shape"] = torch.tensor(due.shape)
        if name == "nvfp4":  # its global scale divides
            state["weight_global_scale"] = 1 / one.global_scales.reshape(1)
        theirs = BaseCompressor.get_value_from_registry(layout).decompress(state, scheme)["weight"]
        # It rounds to its own dtype, and for NVFP4 on the way too.
        torch.testing.assert_close(theirs, due.to(theirs.dtype), rtol=2.0**-7 * (name == "nvfp4"), atol=0)
