"""Does a launch that was prepared on one call bind the tensors, shapes and stream of each later call?

Memory that a call has finished with is filled with NaN, so a descriptor that was kept cannot give the right answer.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import NotMeasured, RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.inputs.sizes import fitted
from epgate.oracles.experts import EXPERT_WEIGHTS

TOKENS = 24
BLOCKED_CYCLES = 2 * 10**9  # about a second of a GPU's clock


def cases(builder: CaseBuilder) -> Iterator[Case]:
    sizes, other = (fitted(builder, hidden, inner, 8, 2, TOKENS) for hidden, inner in ((64, 32), (32, 64)))
    for scenario in SCENARIOS:
        if scenario != "another stream" or builder.device == "cuda":
            yield builder.case(scenario, None, sizes, other=other)


def run(context: RankContext) -> None:
    SCENARIOS[context.case.label](Instance(context))


def _call(instance: Instance, number: int, tokens: int = TOKENS) -> Call[Any]:
    """New values and new routes, in the same shapes."""
    instance.check.step = number
    return instance.call(batch_of(instance.spec.reseeded(number).resized(max_tokens=tokens)), wants=True)


def _poison(*tensors: Tensor) -> None:
    for tensor in tensors:
        # Ids stay in range, so that a stale read gives a wrong answer and no crash.
        tensor.data.fill_(float("nan") if tensor.is_floating_point() else 0)


def _reallocated(instance: Instance) -> None:
    kept = []
    for number in range(4):
        call = _call(instance, number)
        call.run()
        _poison(*call.given.values())
        # Held memory forces new addresses on the next round, and freed memory invites the old ones.
        if number % 2 == 0:
            kept.append(call)
        del call


def _reshaped(instance: Instance) -> None:
    context = instance.context
    second = replace(context.geometry, **context.params["other"])
    other = Instance(context, second)
    room = max(2 * g.experts * g.hidden * max(g.intermediate, TOKENS) for g in (context.geometry, second))
    pools: dict[str, Tensor] = {}

    def pooled(name: str, tensor: Tensor) -> Tensor:
        pool = pools.setdefault(name, tensor.new_empty(room))
        _poison(pool)
        return pool[: tensor.numel()].view(tensor.shape).copy_(tensor).detach()

    for number, (user, tokens) in enumerate(
        ((instance, 9), (instance, TOKENS), (other, TOKENS), (instance, 1), (other, 17))
    ):
        call = _call(user, number, tokens)
        call.present = pooled
        call.run()


def _moved_weight(instance: Instance) -> None:
    """The same tensor objects throughout, as when a sharded optimizer gathers them again."""
    weights, abandoned = _call(instance, 0).run().given, []

    def moved(in_place: bool, name: str, new: Tensor) -> Tensor:
        if name not in EXPERT_WEIGHTS:
            return new
        if in_place:
            weights[name].data.copy_(new)  # same address and version counter, new values
        else:
            abandoned.append(weights[name].data)
            weights[name].data = new
            _poison(abandoned[-1])
        return weights[name]

    for number in range(1, 4):
        call = _call(instance, number)
        call.present = partial(moved, number == 2)
        call.run()


def _microbatches(instance: Instance) -> None:
    calls = [_call(instance, number, tokens) for number, tokens in enumerate((TOKENS, TOKENS, 5, TOKENS))]
    for call in calls:
        call.forward()
    for number in (1, 3, 0, 2):
        instance.check.step = number
        if calls[number].wants:
            calls[number].backward()
        calls[number].judge()
        _poison(*calls[number].given.values())


def _thread(instance: Instance) -> None:
    _call(instance, 0).run()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_call(instance, 1).run).result()


def _stream(instance: Instance) -> None:
    """Work that is sent to an earlier call's stream, or to the default one, waits there and misses its reader."""
    device = instance.context.device
    default, first, second = torch.cuda.default_stream(device), torch.cuda.Stream(device), torch.cuda.Stream(device)
    # Loading a kernel or growing a stream's memory pool may wait for the whole device, so those come first.
    for number, stream in enumerate((first, second, second)):
        with torch.cuda.stream(stream):
            _call(instance, number).run()
    with torch.cuda.stream(second):
        call = _call(instance, 3)
        for stream in (default, first):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(BLOCKED_CYCLES)
        call.forward()
        if call.wants:
            call.backward()
        second.synchronize()
    outlasted = first.query()
    # Its results were copied as they were returned, and a launch that came late has changed them since.
    call.judge()
    if outlasted:
        raise NotMeasured("the call outlasted the blocked streams, so a launch on one of them could go unseen")


SCENARIOS: dict[str, Callable[[Instance], None]] = {
    "freed and reallocated tensors": _reallocated,
    "the same addresses with new shapes": _reshaped,
    "a moved weight": _moved_weight,
    "several live microbatches": _microbatches,
    "another thread": _thread,
    "another stream": _stream,
}
