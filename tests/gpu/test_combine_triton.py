"""The Triton kernels against the CPU path, bit for bit, NaNs included."""

import pytest
import torch

from epgate.gates.core.snapshot import raw
from epgate.gates.inputs.witnesses import FAMILIES, witnesses
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.kernels.delivery import DeliveryError, admit_delivery

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def results(device, rows, slot_to_row, weights, grad, needs=(True, True), view=lambda tensor: tensor):
    rows, slot_to_row, weights, grad = (view(t.to(device, copy=True)) for t in (rows, slot_to_row, weights, grad))
    wanted = [tensor.requires_grad_() for tensor, need in zip((rows, weights), needs, strict=True) if need]
    out = canonical_combine_v1(rows, slot_to_row, weights)
    torch.full_like(rows, float("nan"))  # the row gradient's memory is dirty
    return [out, *torch.autograd.grad(out, wanted, grad)]


def require_same(*inputs, **options):
    for got, want in zip(results("cuda", *inputs, **options), results("cpu", *inputs, **options), strict=True):
        assert torch.equal(raw(got).cpu(), raw(want).cpu())


def sample(tokens, hidden, top_k, spare=3):
    torch.manual_seed(tokens + hidden + top_k)
    rows = torch.randn(tokens * top_k + spare, hidden).bfloat16()
    slot_to_row = torch.randperm(len(rows))[: tokens * top_k].view(tokens, top_k)
    slot_to_row[torch.rand(tokens, top_k) < 0.2] = -1
    rows[~torch.isin(torch.arange(len(rows)), slot_to_row)] = float("nan")
    weights = torch.randn(tokens, top_k).masked_fill(slot_to_row < 0, float("nan"))
    return rows, slot_to_row, weights, torch.randn(tokens, hidden).bfloat16()


SHAPES = [(37, hidden, 8) for hidden in (1, 7, 8, 128, 1023, 1025, 2880, 4096, 7168, 18440, 70001)]
SHAPES += [(9, 264, top_k) for top_k in (1, 3, 10, 17, 40)]
SHAPES += [(70000, 8, 2), (0, 128, 8), (5, 0, 8), (5, 128, 0)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_shape(shape):
    require_same(*sample(*shape))


@pytest.mark.parametrize("needs", [(True, False), (False, True)])
def test_one_gradient_alone(needs):
    require_same(*sample(19, 2056, 8), needs=needs)


def test_no_rows():
    require_same(torch.empty(0, 8).bfloat16(), torch.full((3, 8), -1), torch.ones(3, 8), torch.ones(3, 8).bfloat16())


@pytest.mark.parametrize(
    "view",
    [lambda t: t.T.contiguous().T, lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)],
    ids=["transposed", "misaligned"],
)
def test_views(view):
    require_same(*sample(11, 256, 8))  # the aligned variant is compiled first
    require_same(*sample(11, 256, 8), view=view)


@pytest.mark.parametrize("family", FAMILIES)
def test_witnesses(family):
    terms, weights = witnesses(family, 13, 8, 512, 0)
    require_same(terms.flatten(0, 1), torch.arange(104).view(13, 8), weights, terms[:, 0])


@pytest.mark.parametrize("mask", [0xFFFF, 0x80FF, 0x9FFF, 0x8000], ids=["any", "subnormal", "underflowing", "zeros"])
def test_bit_patterns(mask):
    _, slot_to_row, _, _ = sample(4096, 8, 2, spare=0)
    rows, grad = ((torch.randint(1 << 16, (n, 8)) & mask).short().view(torch.bfloat16) for n in (8192, 4096))
    weights = torch.randint(1 << 32, (4096, 2)).int().view(torch.float32)
    require_same(rows, slot_to_row, weights, grad)
    require_same(rows, slot_to_row, weights, torch.randn(4096, 8).bfloat16())


@pytest.mark.parametrize(("row", "message"), [(-2, "claims row"), (4000, "claims row"), (2**32, "claims"), (0, "two")])
def test_a_bad_map_is_refused(row, message):
    slot_to_row = torch.arange(4000, device="cuda").view(500, 8)
    slot_to_row[499, 7] = row
    with pytest.raises(ValueError, match=message):
        canonical_combine_v1(torch.ones(4000, 8).bfloat16().cuda(), slot_to_row, torch.ones(500, 8).cuda())


def test_an_unadmitted_row_out_of_range_gives_nan():
    rows, slot_to_row = torch.ones(2, 8).bfloat16().cuda(), torch.tensor([[0], [2**40]]).cuda()
    out = canonical_combine_v1(rows, slot_to_row, torch.ones(2, 1).cuda(), admitted=True)
    assert out.isnan().all(dim=1).tolist() == [False, True]


def test_forward_and_backward_replay_from_a_graph():
    rows, slot_to_row, weights, grad = static = [tensor.cuda() for tensor in sample(16, 1024, 8)]
    results("cuda", *static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        leaves = rows.detach().requires_grad_(), weights.detach().requires_grad_()
        with pytest.raises(ValueError, match="admitted=True"):
            canonical_combine_v1(rows, slot_to_row, weights)
        out = canonical_combine_v1(leaves[0], slot_to_row, leaves[1], admitted=True)
        captured = [out, *torch.autograd.grad(out, leaves, grad)]
    for _ in range(2):
        fresh = [rows.roll(1, 0), torch.where(slot_to_row < 0, -1, (slot_to_row + 1) % len(rows)), weights * 3, -grad]
        for buffer, values in zip(static, fresh, strict=True):
            buffer.copy_(values)
        graph.replay()
        for got, want in zip(captured, results("cpu", *static), strict=True):
            assert torch.equal(raw(got).cpu(), raw(want).cpu())


def test_tokens_and_rows_past_32_bit_offsets():
    tokens, hidden = 2**31 // 8192 + 8, 8192
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GB on the GPU")
    rows, grad = (torch.randn(tokens, hidden, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    slot_to_row = torch.arange(tokens, device="cuda")[:, None]
    slot_to_row[-2] = -1
    weights = torch.rand(tokens, 1, device="cuda")
    out = canonical_combine_v1(rows.requires_grad_(), slot_to_row, weights.requires_grad_())
    large = [out, *torch.autograd.grad(out, (rows, weights), grad)]
    tail = torch.where(slot_to_row[-16:] < 0, -1, slot_to_row[-16:] - (tokens - 16))
    small = results("cpu", rows[-16:].detach(), tail, weights[-16:].detach(), grad[-16:])
    for got, want in zip(large, small, strict=True):
        assert torch.equal(raw(got[-16:]).cpu(), raw(want).cpu())


def verdict(labels, slot_to_row, expert_ids, sent, received, device, counts_on):
    tensors = (tensor.to(device) for tensor in (labels, slot_to_row, expert_ids))
    try:
        return admit_delivery(*tensors, 1, sent.to(counts_on), received.to(counts_on))
    except DeliveryError as error:
        return str(error)


@pytest.mark.parametrize("counts_on", ["cpu", "cuda"])
@pytest.mark.parametrize(("tokens", "spare"), [(0, 0), (0, 3), (5, 3), (9000, 3)])
def test_admission_gives_the_cpu_verdict_on_every_change(tokens, spare, counts_on):
    rows, slot_to_row, _, _ = sample(tokens, 1, 8, spare)
    active = slot_to_row >= 0
    expert_ids = torch.randint(64, slot_to_row.shape).masked_fill(~active, -1)
    labels = torch.randint(9, (len(rows), 4), dtype=torch.int32)
    labels[:, 0] = -1
    ids = expert_ids[active][:, None]
    labels[slot_to_row[active]] = torch.cat([torch.ones_like(ids), active.nonzero(), ids], dim=1).int()
    sent = (ids.flatten() % 4).bincount(minlength=4)
    sound = [labels, slot_to_row, expert_ids, sent, sent.clone()]
    assert verdict(*sound, "cuda", counts_on) is None
    refused = 0
    for attempt in range(60 if tokens > 100 else 400):
        changed = [tensor.clone() for tensor in sound]
        flat = changed[attempt % 5].view(-1)
        if len(flat):
            at = int(torch.randint(len(flat), ())) if attempt % 3 else -1
            flat[at] = [-1, -2, 0, flat[at] + 1, flat[at].long() + 2**32][int(torch.randint(5, ()))]
        if attempt % 10 == 3:
            changed[4] = changed[3]  # the two sides agree on a wrong count
        want = verdict(*changed, "cpu", "cpu")
        assert verdict(*changed, "cuda", counts_on) == want
        refused += want is not None
    assert refused > 20


def test_a_combine_that_starts_early_waits_for_its_input():
    torch.manual_seed(0)
    rows, weights = torch.randn(256, 4096).bfloat16(), torch.ones(256, 1)
    order = torch.randperm(256)[:, None]
    moved, on_gpu = rows.cuda(), (order.cuda(), weights.cuda())
    canonical_combine_v1(moved, *on_gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # back to back, each reading what the last one wrote and reusing its input's memory
        out = moved
        for _ in range(200):
            out = canonical_combine_v1(out, *on_gpu, admitted=True)
            rows = rows[order[:, 0]]
    graph.replay()
    assert torch.equal(out.cpu(), rows)
