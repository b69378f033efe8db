"""The bridge's CUDA kernels. Those named `small` are quick enough to run under compute-sanitizer."""

import subprocess
import sys

import pytest
import torch

from epgate.subjects.bridge import Bridge
from epgate.subjects.bridge.gemm import Groups, Rows, multiply_rows, multiply_weight
from epgate.subjects.bridge.scales import scaled_rows
from epgate.subjects.protocols import ceil_div

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)

COUNTS = [130, 0, 1, 64, 321]


def native(**options):
    bridge = Bridge("cuda", **options)
    assert bridge.backend.grouped_weight is not None, bridge.backend.fallback
    return bridge


def whole(*shape):
    """Small whole numbers, on which FP32 sums are exact in any order."""
    return torch.randint(-3, 4, shape).bfloat16()


def shifted(tensor):
    """On the GPU, one element past a 16-byte boundary."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()]).cuda()[1:].view(tensor.shape)


LAYOUTS = {"dense": torch.Tensor.cuda, "transposed": lambda t: t.mT.contiguous().cuda().mT, "shifted": shifted}


def grouping():
    """Each expert's rows are followed by three of padding."""
    counts = torch.tensor(COUNTS, dtype=torch.int32)
    ends = (counts + 3).cumsum(0, dtype=torch.int32) - 3
    rows = int(ends[-1]) + 3
    return Groups((ends - counts).cuda(), ends.cuda(), rows), torch.randint(50, (rows,), dtype=torch.int32)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("width", "depth"), [(16, 8), (272, 328), (24, 64), (262, 67)])
@pytest.mark.parametrize("gated", [False, True])
def test_small_rows_are_exact(layout, width, depth, gated):
    torch.manual_seed(0)
    (groups, gather), x, weight = grouping(), whole(50, depth), whole(len(COUNTS), width, depth)
    want, want_post = torch.full((groups.rows, width), 7.0).bfloat16(), torch.full((groups.rows, width // 2), 7.0)
    out, post = want.cuda(), want_post.bfloat16().cuda() if gated else None
    multiply_rows(native().backend, Rows(x.cuda(), gather.cuda()), groups, LAYOUTS[layout](weight), out, post)
    for expert, span in groups.spans():
        want[span] = x[gather[span]].double() @ weight[expert].double().T
        gate, up = want[span].double().chunk(2, dim=1)
        want_post[span] = gate * gate.sigmoid() * up
    assert torch.equal(out.cpu(), want)
    if gated:
        torch.testing.assert_close(post.cpu().float(), want_post, rtol=2**-8 + 2**-20, atol=1e-30)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("height", "width"), [(8, 8), (136, 264), (131, 257)])
@pytest.mark.parametrize("mode", ["beta", "add", "overwrite"])
def test_small_weight_gradients_are_exact(layout, height, width, mode):
    torch.manual_seed(0)
    (groups, gather), bridge = grouping(), native()
    left, right, start = whole(50, height), whole(groups.rows, width), whole(len(COUNTS), height, width)
    out = LAYOUTS[layout](start if mode == "overwrite" else start.float())
    multiply_weight(bridge.backend, Rows(left.cuda(), gather.cuda()), Rows(right.cuda()), groups, out, mode)
    want = start.double() * (mode != "overwrite")
    for expert, span in groups.spans():
        want[expert] += left[gather[span]].double().T @ right[span].double()
    assert torch.equal(out.cpu(), want.to(out.dtype))
    assert ("TMA reduce" in bridge.notes[0]) == (mode == "add" and layout != "shifted" and width % 4 == 0)


@pytest.mark.parametrize(
    ("rows", "top_k", "experts", "block"),
    [(0, 8, 4, 1), (1, 1, 1, 128), (77, 3, 33, 5), (300, 10, 512, 128), (50, 40, 7, 1), (9001, 8, 32, 128)],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_small_metadata_equals_the_cpus(rows, top_k, experts, block, dtype):
    torch.manual_seed(rows)
    ids, scores = torch.randint(-experts, experts, (rows, top_k), dtype=dtype).clamp(min=-1), torch.randn(rows, top_k)
    words = torch.randint(-(2**31), 2**31, (rows, 9), dtype=torch.int32)
    counts = torch.bincount(ids[ids >= 0], minlength=experts).tolist()
    want = Bridge("cpu", block=block, native=False).metadata(ids, scores, counts, 1152, 8, words)
    for bridge in (native(block=block), Bridge("cuda", block=block, native=False)):
        got = bridge.metadata(ids.cuda(), scores.cuda(), counts, 1152, 8, words.cuda())
        for name in want._fields[: want._fields.index("pre")]:
            assert torch.equal(getattr(got, name).cpu(), getattr(want, name)), (name, bridge.notes)


def layer_inputs(rows, hidden, intermediate, experts=4, top_k=3):
    torch.manual_seed(0)
    x, grad = torch.randn(2, rows, hidden).bfloat16()
    w_gate_up = (torch.randn(experts, 2 * intermediate, hidden) / hidden**0.5).bfloat16()
    w_down = (torch.randn(experts, hidden, intermediate) / intermediate**0.5).bfloat16()
    return x, torch.randint(-1, experts, (rows, top_k)), torch.rand(rows, top_k), w_gate_up, w_down, grad


def step(bridge, inputs, counts=None):
    x, ids, scores, w_gate_up, w_down, grad = (tensor.detach().to(bridge.device) for tensor in inputs)
    leaves = [tensor.requires_grad_() for tensor in (x, scores, w_gate_up, w_down)]
    out = bridge(x, ids, scores, w_gate_up, w_down, counts)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def counts_of(ids, experts=4):
    return torch.bincount(ids[ids >= 0], minlength=experts).tolist()


@pytest.mark.parametrize("sizes", [(0, 64, 32), (200, 136, 264), (33, 67, 5)])
def test_small_layers_agree_with_the_cpu_and_with_each_other(sizes):
    inputs = layer_inputs(*sizes)
    got, padded = step(native(), inputs), step(native(block=128, carrier=True), inputs)
    cpu, fallback = step(Bridge("cpu", native=False), inputs), step(Bridge("cuda", native=False), inputs)
    for mine, other, want, plain in zip(got, padded, cpu, fallback, strict=True):
        assert torch.equal(mine, other)
        for tensor in (mine, plain):
            assert (tensor.cpu().double() - want.double()).norm() <= 2**-8 * want.double().norm()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("rows", "hidden"), [(0, 128), (150, 256), (33, 67), (40, 160)])
def test_small_fp8_rows_give_the_bits_of_their_bf16_values(layout, rows, hidden):
    x, ids, scores, w_gate_up, w_down, grad = (tensor.cuda() for tensor in layer_inputs(rows, hidden, 72))
    codes = LAYOUTS[layout](x.cpu().to(torch.float8_e4m3fn).view(torch.uint8)).view(torch.float8_e4m3fn)
    scales = torch.randint(120, 130, (rows, ceil_div(hidden, 32)), dtype=torch.uint8, device="cuda")
    want = step(native(), (scaled_rows(codes, scales), ids, scores, w_gate_up, w_down, grad))
    leaves = [tensor.requires_grad_() for tensor in (x, scores, w_gate_up, w_down)]
    out = native()(codes, ids, scores, w_gate_up, w_down, scales=scales, grad_to=x)
    for got, wanted in zip([out, *torch.autograd.grad(out, leaves, grad)], want, strict=True):
        assert torch.equal(got, wanted)


def test_small_every_fp8_code_meets_every_scale():
    """Each row is one code and one scale in column 0, and the weight copies that column."""
    codes, scales = torch.zeros(65536, 8, dtype=torch.uint8), (torch.arange(65536) // 256).byte()[:, None]
    codes[:, 0] = torch.arange(65536) % 256
    codes, bounds = codes.view(torch.float8_e4m3fn), torch.tensor([0, 65536], dtype=torch.int32, device="cuda")
    rows, weight = Rows(codes.cuda(), None, scales.cuda()), torch.eye(8, device="cuda").bfloat16()[None]
    got = multiply_rows(native().backend, rows, Groups(bounds[:1], bounds[1:], 65536), weight)
    torch.testing.assert_close(got[:, 0].cpu(), scaled_rows(codes, scales)[:, 0], rtol=0, atol=0, equal_nan=True)


def test_small_weights_may_be_transposed_or_shared():
    x, ids, scores, w_gate_up, w_down, grad = (tensor.cuda() for tensor in layer_inputs(200, 136, 264))
    for change in (lambda w: w.mT.contiguous().mT, lambda w: w[:1].expand_as(w)):
        weights = change(w_gate_up), change(w_down)
        want = step(native(), (x, ids, scores, *(w.contiguous() for w in weights), grad))
        assert all(map(torch.equal, step(native(), (x, ids, scores, *weights, grad)), want))


@pytest.mark.parametrize("depth", [8, 200, 1096])
def test_many_tiles_for_each_block_are_exact(depth):
    """Experts of every height, so that paired, lone and empty tiles follow one another in each block."""
    torch.manual_seed(0)
    counts = torch.tensor([0, 1, 63, 64, 65, 127, 128, 129, 0, 191, 257, 385, 2200, 4225] * 3, dtype=torch.int32)
    ends, rows, width, backend = counts.cumsum(0, dtype=torch.int32), int(counts.sum()), 1288, native().backend
    groups, gather = Groups((ends - counts).cuda(), ends.cuda(), rows), torch.randint(999, (rows,)).int().cuda()
    x, weight = whole(999, depth).cuda(), whole(len(counts), width, depth).cuda()
    want = torch.cat([x[gather[span]].float() @ weight[expert].float().T for expert, span in groups.spans()])
    for given in (Rows(x, gather), Rows(x[gather])):
        for stored in (weight, weight.mT.contiguous().mT):
            assert torch.equal(multiply_rows(backend, given, groups, stored), want.bfloat16())
    right, want = whole(rows, width).cuda(), torch.zeros(len(counts), depth, width, device="cuda")
    for expert, span in groups.spans():
        want[expert] = x[gather[span]].float().T @ right[span].float()
    for given in (Rows(x, gather), Rows(x[gather])):
        for mode, dtype in (("beta", torch.float32), ("add", torch.float32), ("beta", torch.bfloat16)):
            out = torch.ones_like(want, dtype=dtype)
            multiply_weight(backend, given, Rows(right), groups, out, mode)
            assert torch.equal(out, (want + (dtype == torch.float32)).to(dtype))


def test_a_large_layer_agrees_with_the_fallback_and_with_its_own_rows_alone():
    inputs = [tensor.cuda() for tensor in layer_inputs(6000, 2304, 776, experts=6)]
    got = step(native(), inputs)
    assert all(map(torch.equal, step(native(), inputs), got))
    few = [tensor[:150] if tensor.dim() == 2 else tensor for tensor in inputs]
    for mine, alone, plain in zip(got[:3], step(native(), few), step(Bridge("cuda", native=False), few), strict=False):
        assert torch.equal(mine[:150], alone)
        assert (alone.double() - plain.double()).norm() <= 2**-8 * plain.double().norm()


@pytest.mark.parametrize(
    ("rows", "hidden", "intermediate", "experts"),
    [(300, 7168, 2048, 256), (2**20 + 300, 4096, 64, 4), (2**20 + 300, 64, 4096, 4)],
    ids=["weights", "rows", "activations"],
)
def test_past_2_to_the_32_elements(rows, hidden, intermediate, experts):
    """The last 300 rows go to the last expert, and must give what they give with nothing before them."""
    if torch.cuda.get_device_properties(0).total_memory < 75 * 2**30:
        pytest.skip("needs 75 GiB")
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        x, scores = torch.randn(rows, hidden, dtype=torch.bfloat16), torch.rand(rows, 1)
        ids = torch.randint(experts - 1, (rows, 1)).index_fill_(0, torch.arange(rows - 300, rows), experts - 1)
        w_gate_up = torch.randn(experts, 2 * intermediate, hidden, dtype=torch.bfloat16).mul_(hidden**-0.5)
        w_down = torch.randn(experts, hidden, intermediate, dtype=torch.bfloat16)
    want = step(native(), (x[-300:], ids[-300:] * 0, scores[-300:], w_gate_up[-1:], w_down[-1:], x[-300:]))
    for got, wanted in zip(step(native(), (x, ids, scores, w_gate_up, w_down, x)), want, strict=True):
        assert torch.equal(got[-len(wanted) :], wanted)


def test_alignment_changes_no_bit():
    inputs = layer_inputs(200, 136, 264)
    for got, want in zip(step(native(), map(shifted, inputs)), step(native(), inputs), strict=True):
        assert torch.equal(got, want)


def test_both_accumulation_modes_give_the_same_bits_every_time():
    torch.manual_seed(0)
    grad, act = (torch.randn(3000, width, device="cuda").bfloat16() for width in (1024, 768))
    start, offsets = torch.randn(3, 1024, 768, device="cuda"), torch.tensor([1000, 1000, 3000], device="cuda").int()
    outs = [start.clone() for _ in range(20)]
    for number, out in enumerate(outs):
        native(wgrad=("beta", "add")[number % 2]).accumulate(grad, act, offsets, out)
    assert all(torch.equal(out, outs[0]) for out in outs) and not torch.equal(outs[0], start)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["beta", "add"])
def test_subnormals_in_an_accumulator_survive(layout, mode):
    start, rows = torch.full((1, 8, 8), 2.0**-140), torch.zeros(1, 8, dtype=torch.bfloat16, device="cuda")
    out = LAYOUTS[layout](start)
    native(wgrad=mode).accumulate(rows, rows, torch.ones(1, dtype=torch.int32, device="cuda"), out)
    assert torch.equal(out.cpu(), start)


def test_with_counts_a_step_never_waits_and_replays_in_a_graph():
    inputs, bridge = [tensor.cuda() for tensor in layer_inputs(200, 136, 264)], native()
    counts, graph = counts_of(inputs[1]), torch.cuda.CUDAGraph()
    step(bridge, inputs, counts)
    # Capture fails on any wait.
    with torch.cuda.graph(graph):
        replayed = step(bridge, inputs, counts)
    inputs[0].mul_(2)
    inputs[1].copy_(inputs[1].flip(0))
    graph.replay()
    for got, want in zip(replayed, step(bridge, inputs), strict=True):
        assert torch.equal(got, want)


def test_offsets_past_2_to_the_31():
    rows, hidden = 2**31 // 4096 + 300, 4096
    x, weight = torch.zeros(rows, hidden, dtype=torch.bfloat16, device="cuda"), whole(1, hidden, hidden).cuda()
    x[-400:] = whole(400, hidden).cuda()
    bounds = torch.tensor([rows - 400, rows], dtype=torch.int32, device="cuda")
    out = multiply_rows(native().backend, Rows(x), Groups(bounds[:1], bounds[1:], rows), weight)
    assert torch.equal(out[-400:], (x[-400:].double() @ weight[0].double().T).bfloat16())
    del out
    total = torch.zeros(130, hidden, hidden, device="cuda")
    offsets = torch.tensor([0] * 128 + [rows - 400, rows], dtype=torch.int32, device="cuda")
    native(wgrad="add").accumulate(x, x, offsets, total)
    assert torch.equal(total[-1].double(), x[-400:].double().T @ x[-400:].double()) and not total[:-1].any()


def test_wrong_counts_stop_the_device():
    script = (
        "import torch; from epgate.subjects.bridge import Bridge; ones = torch.ones(4, 2, device='cuda');"
        "Bridge('cuda').metadata(ones.long(), ones, [0, 3], 8, 8); torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode and "counts do not match the ids" in done.stderr
