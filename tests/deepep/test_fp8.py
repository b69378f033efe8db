"""The FP8 oracle against torch's own E4M3 and worked values, and the adapters' cast against the oracle."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epgate.gates.core.check import Checker
from epgate.gates.core.chunks import CPU
from epgate.gates.inputs.rows import noise, rows_at
from epgate.gates.transport import wire
from epgate.oracles import fp8
from epgate.subjects.adapters.deepep.fp8 import quantise
from epgate.subjects.declaration import Declaration

WIRES = ["fp8", "fp8_pow2", "fp8_ue8m0"]
EVERY_BF16 = torch.arange(65536).to(torch.int16).view(torch.bfloat16)


def findings(name, rows, count, hidden):
    context = SimpleNamespace(declared=SimpleNamespace(wire=name), check=Checker(CPU))
    assert wire.well_formed(context, rows, count, hidden) == (not context.check.findings)
    return [finding.message for finding in context.check.findings]


def arrives_as_encoded(name, x):
    rows = quantise(x, name)
    assert not findings(name, rows, *x.shape)
    return not len(x) or torch.equal(wire.arrived(name, rows, np.arange(len(x))), wire.encode(name, x))


def group(*first):
    return torch.tensor([*first] + [0.0] * (128 - len(first))).bfloat16()


def test_e4m3_rounds_and_saturates_every_bf16_as_torch_does():
    values = EVERY_BF16[EVERY_BF16.isfinite()]
    assert torch.equal(fp8.e4m3(values.double()), values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize(("peak", "byte", "code"), [(448, 127, 0x7E), (450, 128, 0x76), (-1, 119, 0xF8), (0, 105, 0)])
def test_an_exact_power_stays_and_a_zero_group_takes_the_floor(peak, byte, code):
    codes, scale = fp8.cast(group(peak), power_of_two=True)
    assert (int(fp8.ue8m0(scale)), float(scale), int(codes[0])) == (byte, 2.0 ** (byte - 127), code)


def test_a_float_scale_is_a_product_with_the_rounded_inverse():
    codes, scale = fp8.cast(group(3, -1.5, -0.0), power_of_two=False)
    assert codes[:3].tolist() == [0x7E, 0xF6, 0x80]
    assert float(scale) == float(np.float32(3) * (np.float32(1) / np.float32(448)))


@pytest.mark.parametrize("name", WIRES)
def test_the_cast_matches_the_oracle_for_every_largest_magnitude(name):
    x = (EVERY_BF16[:32768, None].float() * torch.linspace(-1, 0.97, 128)).bfloat16().view(-1, 512)
    assert arrives_as_encoded(name, x)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.sampled_from(WIRES), st.integers(0, 3), st.integers(0, 2**16), st.integers(1, 255), st.booleans())
def test_the_cast_matches_the_oracle_on_any_bits_in_any_layout(name, tokens, seed, binades, strided):
    bits = torch.randint(128 * binades + 128, (tokens, 1024), generator=torch.Generator().manual_seed(seed))
    x = (bits + 0x8000 * (bits // 3 % 2)).to(torch.int16).view(torch.bfloat16)
    assert arrives_as_encoded(name, x.T.contiguous().T if strided else x)


@pytest.mark.parametrize("name", WIRES)
def test_decoded_rows_are_within_half_a_step_of_the_input(name):
    x = rows_at(noise(0, 1024), np.arange(10), CPU)
    decoded = wire.values(name, quantise(x, name))
    assert torch.equal(decoded, wire.as_sent(name, x))
    assert 0 < (decoded.float() / x.float() - 1).abs().max() <= 2**-4 + 2**-7


def test_malformed_rows_are_a_finding():
    x = torch.ones(2, 512).bfloat16()
    data, scales = quantise(x, "fp8")
    for rows, named in [(x, "a tuple"), ((x, scales), "FP8 data"), ((data, scales), "required torch.int32 [2, 1]")]:
        assert named in findings("fp8_ue8m0", rows, 2, 512)[0]


def test_an_fp8_wire_brings_the_scales_gate():
    assert Declaration(kind="transport", wire="fp8_pow2").features == ("fp8",)
    assert Declaration(kind="transport").features == ()
