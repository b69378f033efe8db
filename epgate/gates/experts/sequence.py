"""Does one instance stay right over hundreds of calls, and do its earlier results stay valid?"""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem
from epgate.gates.experts.sizes import small
from epgate.gates.experts.whole import whole_problem
from epgate.gates.routing import Routes
from epgate.oracles.experts import OUT

CALLS = {"experts": 270, "layer": 110}  # the first passes a counter of 8 bits
OTHER_ROUTINGS = ("uneven", "hot-expert", "idle-rank", "empty-experts", "dropped-slots", "all-empty")
LAG_SECONDS, LAG_CYCLES = 0.02, 2_000_000


def cases(setting: CaseBuilder) -> Iterator[Case]:
    calls = CALLS[setting.declared.kind] + setting.soak
    yield setting.case(f"{calls} calls", None, small(setting, max(6, 24 // setting.world)), calls=calls)


def one_input_changed(problem: Problem) -> list[Problem]:
    """Each differs from the one before in one input, so a cache keyed on any of the others goes stale."""
    live = problem.down.shape[2]
    odd = torch.tensor([1.0, -1.0], dtype=torch.bfloat16)[torch.arange(len(problem.down)) % 2, None, None]
    chain = [problem]
    for change in (
        {"x": problem.x.roll(1, 0)},
        {"routes": Routes(np.roll(problem.routes.ids, 1, axis=0), problem.routes.counts)},
        {"weights": problem.weights.roll(1, 0)},
        {"down": problem.down * odd},
        {"gate_up": torch.cat([problem.gate_up[:, :live], problem.gate_up[:, live:] * -odd], dim=1)},
    ):
        chain.append(replace(chain[-1], **change))
    return chain


def _problems(bench: Bench) -> tuple[list[Problem], list[Problem]]:
    """Those of one shape, and those of others."""
    geometry, seed = bench.geometry, bench.trial.seed
    same = one_input_changed(whole_problem(geometry, bench.routes(), seed))
    others = [
        whole_problem(geometry, bench.routes(RoutingSample(name), n), seed + n)
        for n, name in enumerate(OTHER_ROUTINGS, 1)
    ]
    for tokens in (1, geometry.max_tokens // 2, geometry.max_tokens - 1):
        kept = np.arange(len(same[0].x)) % geometry.max_tokens < tokens
        others.append(same[tokens % len(same)].subset(np.flatnonzero(kept), np.full(bench.world, tokens)))
    return same, others


def _refill(buffers: dict[str, Tensor], source: Call) -> list[Tensor]:
    """Through `.data`, as optimizers and graph replays write: no version counter moves."""
    for name, buffer in buffers.items():
        buffer.data[: len(source.inputs[name])] = source.inputs[name]
    return [b if len(b) == len(source.inputs[n]) else b[: len(source.inputs[n])] for n, b in buffers.items()]


def _on_a_lagging_stream(bench: Bench, buffers: dict[str, Tensor], source: Call) -> Tensor:
    """The inputs are ready only in the order of another stream, so a launch on the wrong one reads old ones."""
    usual, other = torch.cuda.current_stream(), torch.cuda.Stream()
    other.wait_stream(usual)
    with torch.cuda.stream(other):
        torch.cuda._sleep(LAG_CYCLES)
        out = bench.forward(*_refill(buffers, source))
    usual.wait_stream(other)
    return out


@torch.no_grad()
def run(trial: RankContext) -> None:
    bench, rng, calls = Bench(trial), np.random.default_rng([trial.seed, 15]), trial.params["calls"]
    second, (same, others) = Bench(trial), _problems(bench)
    sources = [Call(bench, problem) for problem in same + others]
    buffers = {name: tensor.clone() for name, tensor in sources[0].inputs.items()}
    pending: list[tuple[int, Call, Tensor, Tensor]] = []
    for step in range(calls):
        trial.check.step = step
        # Stretches of: the same tensors refilled, the same addresses in new shapes, tensors freed and allocated.
        manner = step // len(same) % 3
        source = sources[step % len(same) if manner == 0 or step // 18 % 2 else int(rng.integers(len(sources)))]
        if bench.on_ranks and step % 11 == 5 and step // 11 % bench.world == bench.rank:
            time.sleep(LAG_SECONDS)
        if manner == 2:
            # A second instance takes a turn now and then, and the two must share no state.
            out = (second if step % 5 == 0 else bench).forward(*(tensor.clone() for tensor in source.inputs.values()))
        elif trial.device.type == "cuda" and not bench.on_ranks and step % 13 == 7:
            out = _on_a_lagging_stream(bench, buffers, source)
        else:
            out = bench.forward(*_refill(buffers, source))
        pending.append((step, source, out, out.clone()))
        if step == calls - 6:
            trial.close(bench.subject)
            bench = Bench(trial)
        # Checking waits for the device, and would hide a race.
        if len(pending) == 512 or step == calls - 1:
            _judge(trial, pending)
            pending = []
        trial.tick()


def _judge(trial: RankContext, pending: list[tuple[int, Call, Tensor, Tensor]]) -> None:
    for step, source, out, first in pending:
        trial.check.step = step
        source.owed.judge(trial.check, OUT, f"the output of call {step + 1}", first, source.sound_tokens)
        trial.check.bits("experts", f"the output of call {step + 1}, overwritten by a later call,", out, first)
