"""Does a launch that was prepared on one call bind the tensors, shapes and stream of each later call?

Memory that a call has finished with is filled with NaN, so a descriptor that was kept cannot give the right answer.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder, RoutingSample
from epgate.gates.core.context import NotMeasured, RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import Problem
from epgate.gates.experts.sizes import fitted
from epgate.gates.experts.whole import whole_problem
from epgate.gates.routing import dealt, route
from epgate.oracles.experts import EXPERT_WEIGHTS

TOKENS = 24
BLOCKED_CYCLES = 2 * 10**9  # about a second of a GPU's clock


def cases(setting: CaseBuilder) -> Iterator[Case]:
    sizes, other = (fitted(setting, hidden, inner, 8, 2, TOKENS) for hidden, inner in ((64, 32), (32, 64)))
    for scenario in SCENARIOS:
        if scenario != "another stream" or setting.device == "cuda":
            yield setting.case(scenario, None, sizes, other=other)


def run(trial: RankContext) -> None:
    SCENARIOS[trial.case.label](Bench(trial))


def _problem(bench: Bench, number: int, tokens: int = TOKENS) -> Problem:
    """New values and new routes, in the same shapes."""
    seed = bench.trial.seed + number
    ids = route(RoutingSample("balanced", number), bench.geometry, 1, seed).ids
    return whole_problem(bench.geometry, dealt(ids[:tokens], 1), seed)


def _call(bench: Bench, number: int, tokens: int = TOKENS) -> Call:
    bench.check.step = number
    return Call(bench, _problem(bench, number, tokens), bench.gradients_if_any())


def _poison(*tensors: Tensor) -> None:
    for tensor in tensors:
        # Ids stay in range, so that a stale read gives a wrong answer and no crash.
        tensor.data.fill_(float("nan") if tensor.is_floating_point() else 0)


def _reallocated(bench: Bench) -> None:
    kept = []
    for number in range(4):
        call = _call(bench, number)
        call.solve()
        _poison(*call.inputs.values(), call.grad)
        # Held memory forces new addresses on the next round, and freed memory invites the old ones.
        if number % 2 == 0:
            kept.append(call)
        del call


def _reshaped(bench: Bench) -> None:
    trial = bench.trial
    second = replace(trial.geometry, **trial.params["other"])
    other = Bench(trial, trial.open(second))
    other.geometry = second
    room = max(2 * g.experts * g.hidden * max(g.intermediate, TOKENS) for g in (trial.geometry, second))
    pools: dict[str, Tensor] = {}
    for number, (user, tokens) in enumerate(((bench, 9), (bench, TOKENS), (other, TOKENS), (bench, 1), (other, 17))):
        call = _call(user, number, tokens)
        for name, tensor in call.inputs.items():
            pool = pools.setdefault(name, tensor.new_empty(room))
            _poison(pool)
            call.inputs[name] = pool[: tensor.numel()].view(tensor.shape).copy_(tensor).detach()
        call.solve()


def _moved_weight(bench: Bench) -> None:
    """The same tensor objects throughout, as when a sharded optimizer gathers them again."""
    first = _call(bench, 0)
    first.solve()
    abandoned = []
    for number in range(1, 4):
        call = _call(bench, number)
        for name in EXPERT_WEIGHTS:
            weight, new = first.inputs[name], call.inputs[name]
            if number == 2:
                weight.data.copy_(new)  # same address and version counter, new values
            else:
                abandoned.append(weight.data)
                weight.data = new
                _poison(abandoned[-1])
            weight.grad = None
            vars(weight).pop("main_grad", None)
            call.inputs[name] = weight
        call.solve()


def _microbatches(bench: Bench) -> None:
    calls = [_call(bench, number, tokens) for number, tokens in enumerate((TOKENS, TOKENS, 5, TOKENS))]
    for call in calls:
        call.forward()
    for number in (1, 3, 0, 2):
        bench.check.step = number
        if calls[number].wants:
            calls[number].backward()
        calls[number].judge()
        _poison(*calls[number].inputs.values(), calls[number].grad)


def _thread(bench: Bench) -> None:
    _call(bench, 0).solve()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_call(bench, 1).solve).result()


def _stream(bench: Bench) -> None:
    """Work that is sent to an earlier call's stream, or to the default one, waits there and misses its reader."""
    device = bench.trial.device
    default, first, second = torch.cuda.default_stream(device), torch.cuda.Stream(device), torch.cuda.Stream(device)
    # Loading a kernel or growing a stream's memory pool may wait for the whole device, so those come first.
    for number, stream in enumerate((first, second, second)):
        with torch.cuda.stream(stream):
            _call(bench, number).solve()
    with torch.cuda.stream(second):
        call = _call(bench, 3)
        for stream in (default, first):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(BLOCKED_CYCLES)
        call.solve()
    outlasted = first.query()
    torch.cuda.synchronize(device)
    if outlasted:
        raise NotMeasured("the call outlasted the blocked streams, so a launch on one of them could go unseen")


SCENARIOS: dict[str, Callable[[Bench], None]] = {
    "freed and reallocated tensors": _reallocated,
    "the same addresses with new shapes": _reshaped,
    "a moved weight": _moved_weight,
    "several live microbatches": _microbatches,
    "another thread": _thread,
    "another stream": _stream,
}
