# mypy: disable-error-code="untyped-decorator"
"""The Triton combine and admission beside a device copy, a slot-loop kernel and eager PyTorch. Needs a GPU.

    python benchmarks/combine.py

Device times are medians over replays of a CUDA graph that goes round enough input sets to overflow the L2 cache.
The targets apply to those, but for two at the small shape. "Alone" is one launch between two events after flushing the
cache, so it overlaps nothing; "no graph" is a Python loop of calls. Both depend on the host, whose speed drifts, so
for those two targets the kernels take turns. Bandwidth counts each input once and each output once.
Admission waits for the device, so it is timed on the host.
Exits 1 if a target is missed.
"""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
import triton
import triton.language as tl
import triton.testing
from torch import Tensor

from epgate.subjects.adapters.sglang import load_ep_gather
from epgate.subjects.kernels import combine_triton
from epgate.subjects.kernels.combine import canonical_combine_v1
from epgate.subjects.kernels.delivery import admit_delivery

SMALL = (128, 7168, 8)
SHAPES = (SMALL, (4096, 7168, 8), (8192, 4096, 10))
WORLD = 16
REPEATS, TURNS = 15, 7


@dataclass(frozen=True)
class Inputs:
    rows: Tensor
    slot_to_row: Tensor
    expert_ids: Tensor
    weights: Tensor
    grad: Tensor


def input_sets(tokens: int, hidden: int, top_k: int) -> list[Inputs]:
    cache = torch.cuda.get_device_properties().L2_cache_size
    with torch.device("cuda"):
        return [
            Inputs(
                torch.randn(tokens * top_k, hidden, dtype=torch.bfloat16),
                torch.randperm(tokens * top_k).view(tokens, top_k),
                torch.randint(256, (tokens, top_k)),
                torch.rand(tokens, top_k),
                torch.randn(tokens, hidden, dtype=torch.bfloat16),
            )
            for _ in range(max(4, 8 * cache // (2 * tokens * top_k * hidden)))
        ]


def device_us(calls: Sequence[Callable[[], object]]) -> float:
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [call() for call in calls]  # all kept, so that no output reuses memory that is still in the cache
    times = []
    for _ in range(REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the device busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(results))
    return float(statistics.median(times))


def alone_us(call: Callable[[], object]) -> float:
    return float(triton.testing.do_bench(call, warmup=5, rep=30, return_mode="median")) * 1e3


def host_us(call: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / 20)
    return statistics.median(times)


def synchronisations(call: Callable[[], object]) -> int:
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        call()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in seen)


@triton.jit
def _slot_loop(
    rows: tl.tensor,
    slot_to_row: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    hidden: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """The usual serving kernel: visit one slot after another, and branch on its expert id."""
    columns = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    for token in range(tl.program_id(1).to(tl.int64), tokens, tl.num_programs(1)):
        total = tl.zeros([1024], tl.float32)
        for slot in range(TOP_K):
            at = token * TOP_K + slot
            if tl.load(expert_ids + at) >= 0:
                row = tl.load(rows + tl.load(slot_to_row + at) * hidden + columns)
                total = tl.fma(row.to(tl.float32), tl.load(weights + at), total)
        tl.store(out + token * hidden + columns, total.to(tl.bfloat16))


def slot_loop(given: Inputs) -> Tensor:
    out = torch.empty_like(given.grad)
    tokens, hidden = out.shape
    tensors = (given.rows, given.slot_to_row, given.expert_ids, given.weights, out)
    _slot_loop[hidden // 1024, min(tokens, 1024)](*tensors, tokens, hidden, given.weights.shape[1], num_warps=2)
    return out


def sglang(ep_gather: Callable[..., None], given: Inputs) -> Tensor:
    out = torch.empty_like(given.grad)
    ep_gather(given.rows, given.expert_ids, given.weights, given.slot_to_row, out)
    return out


def forward(given: Inputs) -> Tensor:
    return canonical_combine_v1(given.rows, given.slot_to_row, given.weights, admitted=True)


def backward(given: Inputs) -> object:
    return combine_triton.backward(given.grad, given.rows, given.slot_to_row, given.weights, len(given.rows))


def eager_forward(given: Inputs) -> Tensor:
    return (given.rows[given.slot_to_row].float() * given.weights[:, :, None]).sum(dim=1).bfloat16()


def eager_backward(given: Inputs) -> object:
    grad = given.grad.float()[:, None]
    row_grad = torch.zeros_like(given.rows)
    row_grad[given.slot_to_row] = (grad * given.weights[:, :, None]).bfloat16()
    return row_grad, (given.rows[given.slot_to_row].float() * grad).sum(dim=2)


def eager_admission(
    labels: Tensor, slot_to_row: Tensor, expert_ids: Tensor, rank: int, sent: Tensor, received: Tensor
) -> None:
    """The same checks, written to synchronise once."""
    active, real = expert_ids >= 0, labels[:, 0] != -1
    row = slot_to_row.clamp(0, len(labels) - 1)
    source, token, slot, expert = labels[row].unbind(2)
    tokens, slots = (torch.arange(size, device=labels.device) for size in slot_to_row.shape)
    own = (row == slot_to_row) & (source == rank) & (token == tokens[:, None]) & (slot == slots)
    sound = torch.where(active, own & (expert == expert_ids), (slot_to_row == -1) & (expert_ids == -1)).all()
    count = real.sum()
    if not (sound & (active.sum() == count) & (sent.sum() == count) & ((sent == received) & (sent >= 0)).all()):
        raise ValueError("the delivery is not sound")


def delivery(given: Inputs) -> tuple[Tensor, Tensor, Tensor, int, Tensor, Tensor]:
    order, top_k = given.slot_to_row.flatten().argsort(), given.slot_to_row.shape[1]
    labels = torch.stack([torch.zeros_like(order), order // top_k, order % top_k, given.expert_ids.take(order)], dim=1)
    sent = (given.expert_ids.flatten() % WORLD).bincount(minlength=WORLD)
    return labels.int(), given.slot_to_row, given.expert_ids, 0, sent, sent.clone()


def copy_bytes_per_us() -> float:
    source = torch.randn(1 << 28, device="cuda")
    # A graph would turn the copy into a node for the copy engine, which may be slower than the kernel.
    target = torch.empty_like(source)
    return 2 * source.nbytes / host_us(lambda: target.copy_(source))


def measure(shape: tuple[int, int, int], copy: float) -> list[tuple[str, float, float]]:
    """Print one shape's figures, and return its targets as (name, measured, least)."""
    sets = input_sets(*shape)
    first = sets[0]
    if not torch.equal(forward(first), slot_loop(first)):
        raise SystemExit(f"{shape}: the canonical combine and the slot loop differ")
    moved = sum(tensor.nbytes for tensor in (first.rows, first.grad, first.slot_to_row, first.weights))
    moved_back = moved + first.rows.nbytes + first.weights.nbytes
    kernels: dict[str, tuple[Callable[[Inputs], object], int]] = {
        "forward": (forward, moved),
        "slot loop": (slot_loop, moved),
        "eager forward": (eager_forward, moved),
        "backward": (backward, moved_back),
        "eager backward": (eager_backward, moved_back),
    }
    with suppress(ImportError):
        kernels["SGLang ep_gather"] = (partial(sglang, load_ep_gather()), moved)

    print(f"\nT, H, K = {shape}")
    us, share = {}, {}
    for name, (kernel, size) in kernels.items():
        us[name] = device_us([partial(kernel, given) for given in sets])
        share[name] = size / us[name] / copy
        line = f"  {name:18}{us[name]:9.1f} us{size / us[name] / 1e6:6.2f} TB/s{share[name]:7.1%} of copy"
        call = partial(kernel, first)
        print(f"{line}{alone_us(call):9.1f} us alone{host_us(call):9.1f} us with no graph")
    ours, eager = partial(admit_delivery, *delivery(first)), partial(eager_admission, *delivery(first))
    ours_us, eager_us, waits = host_us(ours), host_us(eager), synchronisations(ours)
    print(f"  {'admission':18}{ours_us:9.1f} us, {waits} synchronisation")
    print(f"  {'eager admission':18}{eager_us:9.1f} us, {synchronisations(eager)} synchronisation")

    targets = [
        ("forward's speed over the slot loop's", us["slot loop"] / us["forward"], 1.5 if shape == SMALL else 1.0),
        ("admission's speed over eager PyTorch's", eager_us / ours_us, 5.0),
        # It must read its verdict back, so 0 would mean that the counting is broken.
        ("admission synchronises exactly once", float(waits == 1), 1.0),
    ]
    if shape == SMALL:
        for how, timer in (("alone", alone_us), ("with no graph", host_us)):
            turns = [[timer(partial(kernel, first)) for kernel in (forward, slot_loop)] for _ in range(TURNS)]
            mine, theirs = map(statistics.median, zip(*turns, strict=True))
            print(f"  {how}, in turns: forward {mine:.1f} us, slot loop {theirs:.1f} us")
            targets += [(f"forward's speed over the slot loop's, {how}", theirs / mine, 1.0)]
    else:
        targets += [("forward's share of copy", share["forward"], 0.95)]
        targets += [("backward's share of copy", share["backward"], 0.85)]
    return [(f"{shape} {name}", measured, least) for name, measured, least in targets]


def main() -> int:
    if not torch.cuda.is_available():
        print("not measured: no CUDA device")
        return 3
    torch.manual_seed(0)
    copy = copy_bytes_per_us()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"device copy: {copy / 1e6:.2f} TB/s")
    targets = [target for shape in SHAPES for target in measure(shape, copy)]
    print()
    for name, measured, least in targets:
        print(f"{'met   ' if measured >= least else 'MISSED'} {name}: {measured:.3f}, target {least}")
    return int(any(measured < least for _, measured, least in targets))


if __name__ == "__main__":
    sys.exit(main())
