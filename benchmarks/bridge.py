"""The bridge beside other MoE kernels, and the GPU's idle time before it. Needs a Hopper GPU and apache-tvm-ffi.

    python benchmarks/bridge.py

The input is one rank's share of each model at world 8 and 4096 tokens a rank. Work that is compared takes turns,
because a GPU slows down as it draws power. sonic-moe and Liger are measured where they can be imported.

The idle time runs from a dispatch completing to the gated GEMM starting. Both ends are read from the GPU's own clock:
by a one-thread kernel that stands for the dispatch's last instruction, and by the GEMM's first block once the metadata
is complete. The unfused path derives the same tensors in PyTorch, with no checks and no synchronisation, then launches
the same GEMM the same way. An empty kernel in the GEMM's place shows what the host and the driver cost alone.

Exits 1 if a target is missed, or else 3 if one was not measured.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from bridge_rivals import Model, Received, Step, liger, plain_pytorch, receive, sonic_moe, weights_of, with_backward
from torch import Tensor
from torch.nn.functional import grouped_mm

from epgate.subjects.bridge import Bridge, unpack_scales
from epgate.subjects.bridge.activation import swiglu_backward
from epgate.subjects.bridge.build import library
from epgate.subjects.bridge.gemm import Rows, multiply_rows, multiply_weight
from epgate.subjects.bridge.metadata import Metadata, derive_in_torch, groups_of, sizes_of

MODELS = {"DeepSeek-V3": Model(7168, 2048, 256, 8), "Qwen3.5-397B": Model(4096, 1024, 512, 10)}
WARMUP, ROUNDS, BATCHES = 10, 200, 5
TURNS, STEPS_A_TURN = 5, 6
DISPATCH_CYCLES = 2_000_000  # about a millisecond, which is what NVLink needs for these rows
P50_US, P95_US, SPEEDUP, OF_EMPTY_KERNEL = 50, 70, 3, 1.5
OF_GROUPED_MM, OF_PLAIN_PYTORCH = 0.95, 1.2


class Target(NamedTuple):
    name: str
    measured: float | None
    bound: float
    at_most: bool = False

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "NOT MEASURED"
        return "met" if (self.measured <= self.bound if self.at_most else self.measured >= self.bound) else "MISSED"


def milliseconds(steps: dict[str, Step]) -> dict[str, float]:
    """Medians. A turn's first step is not timed, so the host is ahead of the GPU for the others."""
    turns: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in steps}
    for _ in range(TURNS):
        for name, step in steps.items():
            turns[name].append([torch.cuda.Event(enable_timing=True) for _ in range(1 + STEPS_A_TURN)])
            for event in turns[name][-1]:
                step()
                event.record()
    torch.cuda.synchronize()
    return {
        name: float(np.median([a.elapsed_time(b) for events in turns[name] for a, b in pairwise(events)]))
        for name in steps
    }


def report(steps: dict[str, Step], operations: int) -> list[float]:
    times = milliseconds(steps)
    for name, time in times.items():
        print(f"  {name:56}{time:7.3f} ms{operations / time / 1e9:5.0f} TFLOP/s")
    return list(times.values())


@torch.no_grad()
def measure_gemms(bridge: Bridge, batch: Received, w_gate_up: Tensor, w_down: Tensor) -> list[Target]:
    meta = bridge.gated(batch.x, batch.ids, batch.scores, w_gate_up, batch.counts)
    backend, groups, rows, post = bridge.backend, groups_of(meta), Rows(batch.x, meta.gather), Rows(meta.post)
    gathered, operations = batch.x[meta.gather], 2 * groups.rows * w_down[0].numel()
    scales = torch.full((len(batch.x), batch.x.shape[1] // 32), 127, dtype=torch.uint8, device="cuda")
    fp8 = Rows(batch.x.to(torch.float8_e4m3fn), meta.gather, scales)
    dense, by_rows, by_weights = Rows(gathered), partial(multiply_rows, backend), partial(multiply_weight, backend)
    steps: dict[str, Step] = {
        "gated GEMM, with gather and SwiGLU": partial(by_rows, rows, groups, w_gate_up, meta.pre, meta.post),
        "grouped_mm, with neither": partial(grouped_mm, gathered, w_gate_up.mT, offs=meta.ends),
        "gated GEMM from FP8 rows": partial(by_rows, fp8, groups, w_gate_up, meta.pre, meta.post),
        "dx": partial(by_rows, Rows(meta.pre), groups, w_gate_up.mT),
        "dw1 as BF16, with gather": partial(
            by_weights, Rows(meta.pre), rows, groups, torch.empty_like(w_gate_up), "beta"
        ),
    }
    gated, gated_theirs, *_ = report(steps, 2 * operations)
    main_grad = torch.zeros(w_down.shape, device="cuda")
    steps = {
        "down projection": partial(by_rows, post, groups, w_down),
        "grouped_mm": partial(grouped_mm, meta.post, w_down.mT, offs=meta.ends),
        "dz, with SwiGLU and dscore": partial(swiglu_backward, backend, dense, w_down, meta, True),
        "dw2 as BF16": partial(by_weights, dense, post, groups, torch.empty_like(w_down), "beta"),
        "dw2 into main_grad, beta": partial(by_weights, dense, post, groups, main_grad, "beta"),
        "dw2 into main_grad, add on store": partial(by_weights, dense, post, groups, main_grad, "add"),
    }
    down, down_theirs, *_ = report(steps, operations)
    return [
        Target("gated GEMM's speed over grouped_mm's", gated_theirs / gated, OF_GROUPED_MM),
        Target("down projection's speed over grouped_mm's", down_theirs / down, OF_GROUPED_MM),
    ]


def measure_layers(bridge: Bridge, batch: Received, w_gate_up: Tensor, w_down: Tensor) -> list[Target]:
    grad, complete = torch.randn_like(batch.x), True
    forward = partial(bridge, batch.x, batch.ids, batch.scores, w_gate_up, w_down, batch.counts)
    steps = {
        "bridge": with_backward(forward, (batch.x, batch.scores, w_gate_up, w_down), grad),
        "plain PyTorch": plain_pytorch(batch, w_gate_up, w_down, grad),
    }
    for rival in (sonic_moe, liger):
        try:
            steps.update(rival(batch, w_gate_up, w_down, grad))
        except ImportError as error:
            print(f"  {rival.__name__} is not measured: {error}")
            complete = False
    for step in steps.values():
        step()
    named = {f"forward and backward, {name}": step for name, step in steps.items()}
    ours, *theirs = report(named, 6 * sum(batch.counts) * (w_gate_up[0].numel() + w_down[0].numel()))
    over_fastest = min(theirs) / ours
    return [
        Target("forward and backward's speed over plain PyTorch's", theirs[0] / ours, OF_PLAIN_PYTORCH),
        Target("their speed over the fastest rival's", over_fastest if complete or over_fastest < 1 else None, 1),
    ]


def unfused(bridge: Bridge, weight: Tensor, words: Tensor | None, batch: Received) -> Metadata:
    sizes = sizes_of(batch.counts, batch.ids.numel(), bridge.block, weight.shape[1] // 2, False)
    scales = None if words is None else unpack_scales(words)
    meta = derive_in_torch(batch.ids, batch.scores, scales, sizes)
    rows, starts = Rows(batch.x, meta.gather), meta.offsets[:-1]
    bridge.backend.grouped_rows(*rows, starts, meta.ends, weight, meta.pre, meta.post, bridge._started)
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


def waits_for_gpu(step: Step) -> bool:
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


def measure_gaps(batches: list[Received], w_gate_up: Tensor, w_down: Tensor) -> list[Target]:
    plain, padded, first = Bridge("cuda"), Bridge("cuda", block=128), batches[0]
    clock = torch.zeros(2, dtype=torch.int64, device="cuda")
    plain._started = padded._started = clock[1:]
    shape = (max(len(batch.ids) for batch in batches), first.x.shape[1] // 128)
    words = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device="cuda")
    words_of = {id(batch): words[: len(batch.ids)] for batch in batches}

    def whole(batch: Received) -> Tensor:
        return plain(batch.x, batch.ids, batch.scores, w_gate_up, w_down, batch.counts)

    def with_scales(batch: Received) -> Metadata:
        return padded.gated(batch.x, batch.ids, batch.scores, w_gate_up, batch.counts, words_of[id(batch)])

    pairs: dict[str, list[Callable[[Received], object]]] = {
        "BF16": [whole, partial(unfused, plain, w_gate_up, None)],
        "scales, block 128": [with_scales, lambda batch: unfused(padded, w_gate_up, words_of[id(batch)], batch)],
    }
    steps: list[Step] = [lambda: whole(first).backward(first.x.detach())]
    steps += [partial(path, first) for paths in pairs.values() for path in paths]
    targets = [Target("paths that wait for the GPU, in either direction", sum(map(waits_for_gpu, steps)), 0, True)]

    empty = partial(library("cuda")[0].stamp, clock[1:])
    print(f"  {'idle us, p50 and p95':50} {'bridge':>15} {'unfused':>15} {'ratio':>15} {'empty kernel':>15}")
    for name, (fused, apart) in pairs.items():
        for waits, host in ((True, "host starts after the dispatch"), (False, "host runs ahead")):
            found = gaps([fused, lambda _: empty(), apart], batches, clock, waits)
            ours, floor, theirs = np.percentile(found, [50, 95], axis=1).T
            ratio, case = theirs / ours, f"{name}, {host}"
            print(f"  {case:50}", *(f"{figure:7.1f}" for figure in (*ours, *theirs, *ratio, *floor)))
            targets.append(Target(f"{case}: unfused idle time over ours", ratio.min(), SPEEDUP))
            if waits:
                targets.append(Target(f"{case}: p50 over an empty kernel's", ours[0] / floor[0], OF_EMPTY_KERNEL, True))
            else:
                targets += [
                    Target(f"{case}: p50", ours[0], P50_US, True),
                    Target(f"{case}: p95", ours[1], P95_US, True),
                ]
    return targets


def measure(name: str, bridge: Bridge) -> list[Target]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        batches, weights = [receive(MODELS[name]) for _ in range(BATCHES)], weights_of(MODELS[name])
    print(f"\n{name}: {len(batches[0].ids)} rows, {sum(batches[0].counts)} routes")
    targets = measure_gemms(bridge, batches[0], *weights) + measure_layers(bridge, batches[0], *weights)
    targets += measure_gaps(batches, *weights)
    return [target._replace(name=f"{name}, {target.name}") for target in targets]


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a Hopper GPU")
    bridge = Bridge("cuda")
    if bridge.backend.grouped_rows is None:
        sys.exit(f"this benchmark needs the native path, not the {bridge.backend.fallback}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    targets = [target for name in MODELS for target in measure(name, bridge)]
    print()
    for target in targets:
        figure = "" if target.measured is None else f"{target.measured:.3f}, "
        print(f"{target.verdict:6} {target.name}: {figure}at {'most' if target.at_most else 'least'} {target.bound}")
    verdicts = {target.verdict for target in targets}
    return 1 if "MISSED" in verdicts else 3 if "NOT MEASURED" in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
