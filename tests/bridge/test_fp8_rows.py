"""FP8 rows must give the bits of their BF16 values."""

import pytest
import torch

from epgate.subjects.bridge import Bridge, pack_scales
from epgate.subjects.bridge.gemm import Groups, Rows, multiply_rows
from epgate.subjects.protocols import ceil_div


def values(codes, scales):
    powers = torch.where(scales == 255, torch.nan, 2.0 ** (scales.double() - 127))
    return (codes.double() * powers.repeat_interleave(32, dim=1)[:, : codes.shape[1]]).bfloat16()


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("rows", "hidden", "form"),
    [(9, 128, pack_scales), (0, 128, pack_scales), (9, 128, torch.Tensor.int), (20, 70, torch.clone)],
)
def test_the_output_and_every_gradient(layer_inputs, rows, hidden, form, native):
    x, ids, scores, w_gate_up, w_down, grad = layer_inputs(rows, hidden)
    codes = x.detach().to(torch.float8_e4m3fn)
    scales = torch.randint(120, 130, (rows, ceil_div(hidden, 32)), dtype=torch.uint8)
    bridge, rest, wide = Bridge("cpu", native=native), (scores, w_gate_up, w_down), values(codes, scales)
    # It is never read, so it need hold no memory.
    grad_to = torch.full((1, 1), torch.nan, dtype=torch.bfloat16).expand(rows, hidden).requires_grad_()
    got = bridge(codes, ids, *rest, scales=form(scales), grad_to=grad_to)
    want = bridge(wide.requires_grad_(), ids, *rest)
    assert torch.equal(got, want)
    gradients = torch.autograd.grad(got, (grad_to, *rest), grad), torch.autograd.grad(want, (wide, *rest), grad)
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("native", [True, False])
def test_every_code_meets_every_scale(native):
    numbers, bounds = torch.arange(65536)[:, None], torch.tensor([0, 65536], dtype=torch.int32)
    codes, scales = (numbers % 256).byte().view(torch.float8_e4m3fn), (numbers // 256).byte()
    backend, groups = Bridge("cpu", native=native).backend, Groups(bounds[:1], bounds[1:], 65536)
    got = multiply_rows(backend, Rows(codes, None, scales), groups, torch.ones(1, 1, 1).bfloat16())
    torch.testing.assert_close(got, values(codes, scales), rtol=0, atol=0, equal_nan=True)


def test_what_is_missing_is_named(layer_inputs):
    x, *rest, _ = layer_inputs(hidden=128)
    codes, scales = x.detach().to(torch.float8_e4m3fn), torch.ones(9, 1, dtype=torch.int32)
    with pytest.raises(TypeError, match="needs its scales"):
        Bridge("cpu")(codes, *rest)
    with pytest.raises(ValueError, match="grad_to has shape"):
        Bridge("cpu")(codes, *rest, scales=scales, grad_to=x[1:])
    with pytest.raises(ValueError, match="pass a BF16 `grad_to`"):
        Bridge("cpu")(codes.requires_grad_(), *rest, scales=scales)
