"""Does one instance stay right over many unlike calls, with no barrier between them, and do its results stay valid?"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

import numpy as np
import torch

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.catalogue import ROUTINGS
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of, driver_of
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.views import Refilled
from epgate.subjects.declaration import DISTRIBUTED

ROUNDS, ROUNDS_ON_RANKS = 300, 132  # past counters of 8 and of 7 bits
UNJUDGED_ROUNDS = 150  # comparing waits for the device, and would hide a race
# An empty round can hide a fault that comes at a certain call, so they are few, and none is a round number.
EMPTY_ROUNDS = (13, 43, 85)
LAG_SECONDS, LAG_CYCLES = 0.03, 2_000_000


def cases(builder: CaseBuilder) -> Iterator[Case]:
    kind = builder.declared.kind
    rounds = (ROUNDS_ON_RANKS if kind in DISTRIBUTED else ROUNDS) + builder.soak
    yield builder.case(f"{rounds} rounds", sizes=driver_of(kind).sizes("sequence", builder), rounds=rounds)


def _batches(spec: InputSpec) -> Iterator[tuple[int, Batch]]:
    """In turns: a new shape, then that shape again with one input changed at a time."""
    skipped = {"all-empty"} if spec.declared.limits.inactive_slots else {"all-empty", "dropped-slots"}
    names, most = [name for name in ROUTINGS if name not in skipped], spec.geometry.max_tokens
    rng = np.random.default_rng(spec.seed)
    for turn in count():
        tokens = most if turn % 5 in (0, 1) else int(rng.integers(1, most + 1))
        routed = spec.reseeded(turn).routed(names[turn % len(names)], turn // len(names) % 2)
        batch = batch_of(routed.resized(max_tokens=tokens), "exact")
        yield from ((turn, one) for one in (batch, *batch.variants()))


@contextmanager
def _lagging_stream() -> Iterator[None]:
    """The inputs are ready only in the order of another stream, so a launch on the wrong one reads old ones."""
    usual, other = torch.cuda.current_stream(), torch.cuda.Stream()
    other.wait_stream(usual)
    with torch.cuda.stream(other):
        yield
    usual.wait_stream(other)


def _after_a_lag(call: Call[Any]) -> None:
    present = call.present

    def late(name: str, tensor: torch.Tensor) -> torch.Tensor:
        torch.cuda._sleep(LAG_CYCLES)
        return present(name, tensor)

    call.present = late


def _may_train(instance: Instance, batch: Batch) -> bool:
    """Whether experts can take gradients with no route is for `gradients` to ask, under routings that say so."""
    return not instance.driver.has_experts or batch.routes.every_rank_sends()


def _play(call: Call[Any], step: int) -> None:
    """Now and then one rank falls behind, before any one stage, while the others press on."""
    instance, stages = call.instance, [*call.stages(), *([call.backward] if call.wants else [])]
    late = instance.world > 1 and step % 7 == 0 and step // 7 % instance.world == instance.rank
    lags = call.device.type == "cuda" and not instance.on_ranks and not call.wants and step % 13 == 7
    if lags:
        _after_a_lag(call)
    records = bool(call.wants) or (step % 2 == 0 and _may_train(instance, call.batch))
    with torch.set_grad_enabled(records), _lagging_stream() if lags else nullcontext():
        for point, stage in enumerate(stages):
            if late and point == step // 7 % 3 % len(stages):
                time.sleep(LAG_SECONDS)
            stage()


def run(context: RankContext) -> None:
    instance, second, buffers, rounds = Instance(context), Instance(context), Refilled(), context.params["rounds"]
    pending: list[Call[Any]] = []

    def play(user: Instance, batch: Batch, wants: bool, refilled: bool) -> None:
        call = user.call(batch, wants and _may_train(user, batch))
        call.inspect, call.earlier = False, pending[-1] if pending else None
        if refilled and not call.wants:
            call.present = buffers
        _play(call, context.check.step)
        pending.append(call)

    for step, (turn, batch) in zip(range(1, rounds + 1), _batches(context.spec), strict=False):
        context.check.step = step
        if step in EMPTY_ROUNDS:
            batch = batch.take(np.zeros(0, np.int64), 0 * batch.routes.counts)
        if step % 23 == 11:  # the two must share no state
            play(second, next(batch.variants()), wants=False, refilled=False)
        # Two turns in three refill the same tensors. The third frees and allocates them.
        play(instance, batch, wants=step % 11 in (9, 10), refilled=turn % 3 < 2)
        if len(pending) >= UNJUDGED_ROUNDS or step == rounds:
            for call in pending:
                call.judge()
                context.tick()
            pending = pending[-1:]
        context.tick()
    instance.close()
    Instance(context).call(batch_of(context.spec, "exact")).run()
    pending[-1].recheck()
