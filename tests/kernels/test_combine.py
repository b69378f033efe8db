"""The canonical combine's CPU path, against exact rational arithmetic."""

import math
import struct
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from epgate.subjects.kernels.combine import canonical_combine_v1

INF, NAN = math.inf, math.nan


def nearest(exact, digits):
    """A non-zero Fraction rounded to FP32's range with this many significant bits, ties to even."""
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(exact)
    spacing = Fraction(2) ** (max(exponent, -126) - digits + 1)
    size = round(abs(exact) / spacing) * spacing
    return math.copysign(INF if size >= 2**128 else float(size), 1 if exact > 0 else -1)


def fma(a, b, c):
    if all(map(math.isfinite, (a, b, c))) and (exact := Fraction(a) * Fraction(b) + Fraction(c)):
        return nearest(exact, 24)
    return a * b + c  # zeros, infinities and NaN follow the same rules in FP64


def bf16(value):
    return nearest(Fraction(value), 8) if value and math.isfinite(value) else value


def tree(terms):
    if len(terms) == 1:
        return terms[0]
    half = 1 << (len(terms) - 1).bit_length() - 1
    return fma(tree(terms[:half]), 1.0, tree(terms[half:]))


def same(got, want):
    return [repr(value) for value in got.flatten().tolist()] == [repr(value) for value in want]


def floats(fraction_bits):
    exponents = st.sampled_from([0, 1, 2, 60, 63, 97, 103, 119, 126, 127, 128, 135, 151, 190, 254, 255])
    fractions = st.sampled_from([0, 1, 2**fraction_bits - 1, 2 ** (fraction_bits - 1)]) | st.integers(
        0, 2**fraction_bits - 1
    )
    words = st.builds(lambda s, e, f: s << 31 | e << 23 | f << 23 - fraction_bits, st.booleans(), exponents, fractions)
    return words.map(lambda word: struct.unpack("f", struct.pack("I", word))[0])


def one_token(rows, weights, grad):
    rows = torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True)
    weights = torch.tensor([weights], requires_grad=True)
    out = canonical_combine_v1(rows, torch.arange(len(rows))[None], weights)
    return out, *torch.autograd.grad(out, (rows, weights), torch.tensor([grad], dtype=torch.bfloat16))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.data(), st.integers(1, 4), st.integers(1, 5))
def test_all_three_programs_on_any_numbers(data, top_k, hidden):
    row = st.lists(floats(7), min_size=hidden, max_size=hidden)
    rows, grad = [data.draw(row) for _ in range(top_k)], data.draw(row)
    weights = [data.draw(floats(23)) for _ in range(top_k)]
    totals = [0.0] * hidden
    for values, weight in zip(rows, weights, strict=True):
        totals = [fma(value, weight, total) for value, total in zip(values, totals, strict=True)]
    out, row_grad, weight_grad = one_token(rows, weights, grad)
    assert same(out, map(bf16, totals))
    assert same(row_grad, [bf16(fma(g, weight, -0.0)) for weight in weights for g in grad])
    assert same(weight_grad, [tree([fma(g, v, -0.0) for g, v in zip(grad, row, strict=True)]) + 0.0 for row in rows])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_sum_that_fp64_rounds_onto_a_tie(sign):
    out, _, _ = one_token([[sign * 1.0], [sign * 205.0]], [1 + 2**-8, 5237765 * 2**-54], [1.0])
    assert out.item() == sign * 1.0078125


@pytest.mark.parametrize("hidden", [6, 127, 128, 1031])
def test_the_weight_gradient_is_the_stated_tree(hidden):
    torch.manual_seed(hidden)
    rows, grad = ((torch.randn(n, hidden) * 2.0 ** torch.randint(12, (n, hidden))).bfloat16().tolist() for n in (4, 1))
    _, _, got = one_token(rows, [1.0] * 4, grad[0])
    assert same(got, [tree([g * value for g, value in zip(grad[0], row, strict=True)]) for row in rows])


def test_an_inactive_slot_keeps_a_negative_zero():
    rows = torch.tensor([[-(2.0**-100)]]).bfloat16()
    assert same(canonical_combine_v1(rows, torch.tensor([[0, -1]]), torch.tensor([[2.0**-100, NAN]])), [-0.0])


def test_nans_have_one_form():
    out, row_grad, weight_grad = one_token([[-NAN] * 19], [-NAN], [1.0] * 19)
    assert torch.cat([out, row_grad]).view(torch.int16).unique().tolist() == [0x7FFF]
    assert weight_grad.view(torch.int32).item() == 0x7FFFFFFF


def test_padding_and_inactive_slots_are_left_out_and_get_zeros():
    rows = torch.tensor([[NAN], [2.0], [INF]], dtype=torch.bfloat16, requires_grad=True)
    weights = torch.tensor([[NAN, 3.0], [INF, NAN]], requires_grad=True)
    out = canonical_combine_v1(rows, torch.tensor([[-1, 1], [-1, -1]]), weights)
    assert same(out, [6.0, 0.0])
    out.mul_(1).backward(torch.tensor([[5.0], [NAN]]).bfloat16())
    assert same(rows.grad, [0.0, 15.0, 0.0])
    assert same(weights.grad, [0.0, 10.0, 0.0, 0.0])


def test_blocks_and_strides_change_nothing():
    torch.manual_seed(0)
    rows = torch.randn(3000, 120).bfloat16().T.requires_grad_()
    slot_to_row, weights = torch.randperm(120).view(4, 30).T, torch.rand(4, 30).T.requires_grad_()
    whole = canonical_combine_v1(rows, slot_to_row, weights)
    apart = torch.cat([canonical_combine_v1(rows.contiguous(), slot_to_row[[t]], weights[[t]]) for t in range(30)])
    assert torch.equal(whole, apart)
    grads = [torch.autograd.grad(out.sum(), (rows, weights)) for out in (whole, apart)]
    assert all(map(torch.equal, *grads))


@pytest.mark.parametrize(
    ("row_count", "tokens", "hidden", "top_k"), [(0, 0, 4, 2), (0, 3, 4, 2), (2, 1, 0, 2), (2, 3, 4, 0)]
)
def test_empty_sizes(row_count, tokens, hidden, top_k):
    rows = torch.ones(row_count, hidden, dtype=torch.bfloat16, requires_grad=True)
    weights = torch.ones(tokens, top_k, requires_grad=True)
    out = canonical_combine_v1(rows, torch.full((tokens, top_k), -1), weights)
    out.sum().backward()
    assert out.shape == (tokens, hidden)
    assert not (out.any() or rows.grad.any() or weights.grad.any())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rows": torch.ones(4, 8)}, TypeError, "rows is torch.float32"),
        ({"rows": torch.ones(32).bfloat16()}, ValueError, r"rows has shape \[32\]"),
        ({"rows": torch.ones(4, 8).bfloat16().to_sparse()}, TypeError, "sparse"),
        ({"rows": torch.ones(4, 8, device="meta").bfloat16()}, ValueError, "rows is on meta"),
        ({"slot_to_row": [[0, 1, 2]]}, TypeError, "slot_to_row is list"),
        ({"slot_to_row": torch.tensor([[0, 1, 4]])}, ValueError, "slot 2 claims row 4"),
        ({"slot_to_row": torch.tensor([[0, -2, 1]])}, ValueError, "slot 1 claims row -2"),
        ({"slot_to_row": torch.tensor([[3, -1, 3]])}, ValueError, "row 3 serves two slots"),
        ({"weights": torch.ones(3, 1)}, ValueError, r"required \[1, 3\]"),
        ({"weights": torch.ones(1, 3, device="meta")}, ValueError, "weights is on meta"),
    ],
)
def test_refusals(change, error, message):
    good = {"rows": torch.ones(4, 8).bfloat16(), "slot_to_row": torch.tensor([[0, 1, 2]]), "weights": torch.ones(1, 3)}
    with pytest.raises(error, match=message):
        canonical_combine_v1(**good | change)
