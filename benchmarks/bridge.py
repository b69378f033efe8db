"""The GPU's idle time from a dispatch completing to the gated GEMM starting. Needs a Hopper GPU and apache-tvm-ffi.

    python benchmarks/bridge.py

One rank's share of DeepSeek-V3 at world 8 and 4096 tokens a rank. Both ends are read from the GPU's own clock: by a
one-thread kernel that stands for the dispatch's last instruction, and by the GEMM's first block. The unfused path
derives the same tensors in PyTorch, with no checks and no synchronisation, then launches the same GEMM the same way.
An empty kernel in the GEMM's place shows what the host and the driver cost alone. Exits 1 if a target is missed.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from epgate.subjects.bridge import Bridge, unpack_scales
from epgate.subjects.bridge.build import library
from epgate.subjects.bridge.edges import groups_of
from epgate.subjects.bridge.gemm import Rows, multiply_rows, multiply_weight
from epgate.subjects.bridge.metadata import Metadata, derive_in_torch, sizes_of

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K, WORLD, TOKENS = 7168, 2048, 256, 8, 8, 4096
LOCAL = EXPERTS // WORLD
WARMUP, ROUNDS, BATCHES = 10, 200, 5
DISPATCH_CYCLES = 2_000_000  # about a millisecond, which is what NVLink needs for these rows
P50_US, P95_US, SPEEDUP = 50, 70, 3


@dataclass(frozen=True)
class Received:
    x: Tensor
    ids: Tensor
    scores: Tensor
    scale_words: Tensor
    counts: list[int]


def receive() -> Received:
    """What DeepEP gives rank 0 when every token draws its experts evenly."""
    ids = torch.rand(WORLD * TOKENS, EXPERTS).topk(TOP_K).indices
    ids = ids.masked_fill(ids >= LOCAL, -1)[(ids < LOCAL).any(dim=1)]
    x = torch.randn(len(ids), HIDDEN, dtype=torch.bfloat16, requires_grad=True)
    scores = (torch.rand(ids.shape) * (ids >= 0)).requires_grad_()
    words = torch.randint(-(2**31), 2**31, (len(ids), HIDDEN // 128), dtype=torch.int32)
    return Received(x, ids, scores, words, torch.bincount(ids[ids >= 0], minlength=LOCAL).tolist())


def unfused(bridge: Bridge, weight: Tensor, scaled: bool, batch: Received) -> Metadata:
    sizes = sizes_of(batch.counts, batch.ids.numel(), bridge.block, INTERMEDIATE, False)
    meta = derive_in_torch(batch.ids, batch.scores, unpack_scales(batch.scale_words) if scaled else None, sizes)
    starts = meta.offsets[:-1]
    bridge.backend.grouped_rows(batch.x, meta.gather, starts, meta.ends, weight, meta.pre, meta.post, bridge._started)
    return meta


def gaps(paths: list[Callable[[Received], object]], batches: list[Received], clock: Tensor, waits: bool) -> np.ndarray:
    """Microseconds, [path, round]. The paths take turns, and the rows change every round."""
    stamp, dispatched = library("cuda")[0].stamp, clock[:1]
    found = np.empty((len(paths), WARMUP + ROUNDS))
    for turn in range(WARMUP + ROUNDS):
        for number, path in enumerate(paths):
            batch = batches[turn % BATCHES]
            torch.cuda._sleep(DISPATCH_CYCLES)
            stamp(dispatched)
            if waits:
                torch.cuda.synchronize()
            result = path(batch)
            end, start = clock.tolist()
            found[number, turn] = (start - end) / 1000
            del result
    return found[:, WARMUP:]


def waits_for_gpu(step: Callable[[], object]) -> bool:
    """Behind a busy GPU, a step that never waits returns while the GPU is still busy."""
    # Loading a kernel waits, and autograd loads the one that adds to a `.grad` only on the second step.
    for _ in range(WARMUP):
        step()
    torch.cuda.synchronize()
    torch.cuda._sleep(200 * DISPATCH_CYCLES)
    busy = torch.cuda.current_stream().record_event()
    step()
    waited: bool = busy.query()
    torch.cuda.synchronize()
    return waited


def milliseconds(step: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for event in events:
        step()
        event.record()
    torch.cuda.synchronize()
    return float(np.median([a.elapsed_time(b) for a, b in pairwise(events)]))


@torch.no_grad()
def report_gemms(bridge: Bridge, batch: Received, w_gate_up: Tensor, w_down: Tensor) -> None:
    meta = bridge.gated(batch.x, batch.ids, batch.scores, w_gate_up, batch.counts)
    backend, groups, rows = bridge.backend, groups_of(meta), Rows(batch.x, meta.gather)
    gathered, out = batch.x[meta.gather], torch.zeros(w_down.shape)
    steps: dict[str, tuple[int, Callable[[], object]]] = {
        "gated GEMM, with gather and SwiGLU": (
            2,
            partial(multiply_rows, backend, rows, groups, w_gate_up, meta.pre, meta.post),
        ),
        "torch grouped_mm, with neither": (2, partial(torch._grouped_mm, gathered, w_gate_up.mT, meta.ends)),
        "down projection": (1, partial(multiply_rows, backend, Rows(meta.post), groups, w_down)),
        "dw2, beta": (1, partial(multiply_weight, backend, rows, Rows(meta.post), groups, out, "beta")),
        "dw2, add on store": (1, partial(multiply_weight, backend, rows, Rows(meta.post), groups, out, "add")),
    }
    for name, (halves, step) in steps.items():
        time = milliseconds(step)
        print(f"{name:36} {time:6.2f} ms {2 * halves * groups.rows * HIDDEN * INTERMEDIATE / time / 1e9:5.0f} TFLOP/s")


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU")
    plain, padded = Bridge("cuda"), Bridge("cuda", block=128)
    if plain.backend.grouped_rows is None:
        sys.exit(f"this benchmark needs the native path, not the {plain.backend.fallback}")
    torch.manual_seed(0)
    with torch.device("cuda"):
        batches = [receive() for _ in range(BATCHES)]
        w_gate_up = (torch.randn(LOCAL, 2 * INTERMEDIATE, HIDDEN, dtype=torch.bfloat16) * HIDDEN**-0.5).requires_grad_()
        w_down = (torch.randn(LOCAL, HIDDEN, INTERMEDIATE, dtype=torch.bfloat16) * INTERMEDIATE**-0.5).requires_grad_()
        clock = torch.zeros(2, dtype=torch.int64)
    plain._started = padded._started = clock[1:]
    first = batches[0]
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: {len(first.ids)} rows, {sum(first.counts)} routes"
    )

    def whole(batch: Received) -> Tensor:
        return plain(batch.x, batch.ids, batch.scores, w_gate_up, w_down, batch.counts)

    def with_scales(batch: Received) -> Metadata:
        return padded.gated(batch.x, batch.ids, batch.scores, w_gate_up, batch.counts, batch.scale_words)

    pairs: dict[str, list[Callable[[Received], object]]] = {
        "BF16": [whole, partial(unfused, plain, w_gate_up, False)],
        "scales, block 128": [with_scales, partial(unfused, padded, w_gate_up, True)],
    }
    steps: dict[str, Callable[[], object]] = {"forward and backward": lambda: whole(first).backward(first.x.detach())}
    for name, paths in pairs.items():
        steps |= {f"{name}, bridge": partial(paths[0], first), f"{name}, unfused": partial(paths[1], first)}
    waiting = [name for name, step in steps.items() if waits_for_gpu(step)]
    print(f"MISSED: the host waits in {waiting}" if waiting else "No path waits for the GPU, in either direction.")

    met = not waiting
    empty = partial(library("cuda")[0].stamp, clock[1:])
    print(f"{'us, p50 and p95':50} {'bridge':>15} {'unfused':>15} {'ratio':>15} {'empty kernel':>15}")
    for name, (fused, apart) in pairs.items():
        for waits, host in ((True, "host starts after the dispatch"), (False, "host runs ahead")):
            found = gaps([fused, lambda _: empty(), apart], batches, clock, waits)
            ours, floor, theirs = np.percentile(found, [50, 95], axis=1).T
            ratio = theirs / ours
            good = ours[0] <= P50_US and ours[1] <= P95_US and ratio.min() >= SPEEDUP
            met = met and good
            figures = " ".join(f"{figure:7.1f}" for figure in (*ours, *theirs, *ratio, *floor))
            print(f"{name + ', ' + host:50} {figures}{'' if good else '  MISSED'}")
    with torch.device("cuda"):
        report_gemms(plain, first, w_gate_up, w_down)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
