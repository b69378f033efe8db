"""What the bytes of each format mean, and what the stored inputs hold."""

import math

import numpy as np
import pytest
import torch

from epgate.gates.core.case import Case, InputSpec, RoutingSample
from epgate.gates.core.chunks import CPU
from epgate.gates.core.driver import batch_of
from epgate.gates.inputs.rows import rows_at
from epgate.gates.quantised.stacks import decoded, stack_types, weights_as_given
from epgate.oracles.formats import QUANTISED_FORMATS
from epgate.oracles.formats.elements import E2M1, E4M3, E8M0, INT4
from epgate.oracles.formats.layout import Stored
from epgate.subjects.declaration import Declaration
from epgate.subjects.faults.quantised_sound import hopper_sum
from epgate.subjects.protocols import FORMATS, GROUPS, Geometry

BYTES = torch.arange(256, dtype=torch.uint8)
FP8 = torch.float8_e4m3fn
each_format = pytest.mark.parametrize("name", QUANTISED_FORMATS)


def made(name, values, hidden=288, intermediate=256, experts=4, tokens=8):
    geometry = Geometry(hidden, experts, 2, intermediate, tokens, format=name)
    spec = InputSpec(Case("", geometry, RoutingSample("balanced")), 1, 5, Declaration(kind="experts"))
    return batch_of(spec, values), geometry, np.arange(experts), CPU


def test_the_protocol_and_the_oracle_know_the_same_formats():
    assert ("bf16", *QUANTISED_FORMATS) == FORMATS
    assert {name: one.block[1] for name, one in QUANTISED_FORMATS.items() if one.block[1] < 128} == GROUPS
    assert all(("fp8" in name) == bool(one.activation_group) for name, one in QUANTISED_FORMATS.items())


@pytest.mark.parametrize(("element", "dtype"), [(E4M3, FP8), (E8M0, torch.float8_e8m0fnu)])
def test_every_byte_is_what_torch_takes_it_for(element, dtype):
    torch.testing.assert_close(element.decode(BYTES), BYTES.view(dtype).double(), rtol=0, atol=0, equal_nan=True)


def test_the_first_code_lies_at_the_low_end():
    assert E2M1.decode(torch.tensor([0x71, 0x9E], dtype=torch.uint8)).tolist() == [0.5, 6, -4, -0.5]
    assert INT4.decode(torch.tensor([0xF9876510 - 2**32], dtype=torch.int32)).tolist() == [-8, -7, -3, -2, -1, 0, 1, 7]


def test_ragged_blocks_and_global_scales():
    scales = torch.tensor([[[2.0, 3], [5, 7]]])
    blocks = QUANTISED_FORMATS["fp8-block"].decode(Stored(torch.ones(1, 129, 130).to(FP8), scales))
    assert blocks[0, 127:, 127:].tolist() == [[2, 3, 3], [5, 7, 7]]
    ones = torch.full((1, 2, 16), 0x22, dtype=torch.uint8)
    halves = QUANTISED_FORMATS["nvfp4"].decode(Stored(ones, scales.to(FP8), torch.tensor([[10.0, 100]])))
    assert halves[0, :, 15:17].tolist() == [[20, 30], [500, 700]]


@pytest.mark.parametrize(
    ("name", "codes", "scales"),
    [
        ("fp8-block", (288, FP8), (4, 3, torch.float32)),
        ("fp8-channel", (288, FP8), (512, 1, torch.float32)),
        ("mxfp8", (288, FP8), (512, 9, torch.uint8)),
        ("mxfp4", (144, torch.uint8), (512, 9, torch.uint8)),
        ("mxfp4-fp8", (144, torch.uint8), (512, 9, torch.uint8)),
        ("int4", (36, torch.int32), (512, 9, torch.bfloat16)),
        ("nvfp4", (144, torch.uint8), (512, 18, FP8)),
    ],
)
def test_the_tensors_are_the_manuals(name, codes, scales):
    inputs = made(name, "ordinary")
    given = {key: (*tensor.shape[1:], tensor.dtype) for key, tensor in weights_as_given(*inputs).items()}
    assert given == {key: (*shape, dtype) for key, (shape, dtype) in stack_types(inputs[1]).items()}
    assert (given["w_gate_up"], given["s_gate_up"]) == ((512, *codes), scales)
    expected = ((2, torch.float32), (torch.float32,)) if name == "nvfp4" else (None, None)
    assert (given.get("g_gate_up"), given.get("g_down")) == expected


@each_format
def test_exact_weights_are_stored_without_loss_and_no_scale_is_its_neighbours(name):
    batch, geometry, experts, _ = inputs = made(name, "exact")
    assert all(map(torch.equal, decoded(*inputs), (stack.double() for stack in batch.experts(experts, CPU))))
    first, down = (
        QUANTISED_FORMATS[name].scales(*stored[1:]) for stored in batch.encoding(batch.experts, geometry, experts, CPU)
    )
    gate, up = first.chunk(2, dim=1)
    assert (gate != up).all()
    for grid in (gate, up, down):
        assert all(grid.diff(dim=axis).all() for axis in range(3))


@each_format
def test_every_code_occurs_in_every_column_and_scales_span_a_checkpoints_range(name):
    format, (batch, *inputs) = QUANTISED_FORMATS[name], made(name, "every code", 256, 32, experts=16)
    _, down = batch.encoding(batch.experts, *inputs)
    due = {repr(value) for value in format.element.values if not math.isnan(value)}  # which tells -0 from 0
    assert all(set(map(repr, column.tolist())) == due for column in format.element.decode(down.codes)[3].T)
    largest = format.scales(*down[1:]) * format.element.largest
    assert largest.min() < 2.0**-10 and largest.max() > 4


@pytest.mark.parametrize("name", ["fp8-block", "fp8-channel", "mxfp8"])
def test_every_recipe_takes_a_power_of_two_for_exact_tokens_and_their_activations(name):
    batch, *_ = inputs = made(name, "exact", 256, 256)
    x = rows_at(batch.x, np.arange(8), CPU).double()
    gate, up = (x @ decoded(*inputs)[0][0].T).chunk(2, dim=1)
    assert gate.min() >= 64
    for values in (x.float(), (gate * up).float()):
        groups = values.unflatten(1, (-1, min(256, QUANTISED_FORMATS[name].activation_group)))
        amax = groups.abs().amax(dim=2, keepdim=True)
        for scales in (amax / 448, amax * (1 / 448), 1 / (448 / amax), 2 ** (amax.log2().floor() - 8)):
            assert (torch.frexp(scales).mantissa == 0.5).all() and len(scales.unique()) > 1
            assert torch.equal((groups / scales).to(FP8).float() * scales, groups)


def test_the_emulated_accumulator_has_13_bits_after_the_point():
    assert hopper_sum(torch.tensor([[448.0, 1, -448]]), torch.tensor([[448.0, 1, 448]])).item() == 0
    assert hopper_sum(torch.tensor([[128.0, 1, -128]]), torch.tensor([[64.0, 1, 64]])).item() == 1
    rows, codes = torch.randn(2, 8, 7168, generator=torch.Generator().manual_seed(0)).abs().to(FP8).float()
    assert 0.08 < float(1 - (hopper_sum(rows, codes) / (rows @ codes.T)).mean()) < 0.16
