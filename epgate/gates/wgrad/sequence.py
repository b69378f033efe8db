"""Does one instance stay right over hundreds of calls, into several buffers, with inputs refilled in place?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts.sizes import small
from epgate.gates.wgrad.accumulation import counts_of
from epgate.gates.wgrad.ledger import Ledger, whole_rows

CALLS = 270  # passes a counter of 8 bits
EACH = 30  # calls into one buffer


def cases(setting: CaseBuilder) -> Iterator[Case]:
    calls = CALLS + setting.soak
    yield setting.case(f"{calls} calls", None, small(setting, 24), calls=calls)


def run(trial: RankContext) -> None:
    rng, counts, calls = np.random.default_rng([trial.seed, 22]), counts_of(trial), trial.params["calls"]
    # The first few have one shape, and differ from each other in one input alone.
    first = whole_rows(trial.geometry, counts, trial.seed, 4 * EACH)
    pool = [first, replace(first, grad=-first.grad), replace(first, grad=-first.grad, act=first.act.flip(1))]
    pool.append(replace(pool[-1], offsets=first.counts.flip(0).cumsum(0).int()))
    for number, other in enumerate((counts // 2, 0 * counts, counts * (np.arange(len(counts)) % 2), counts // 5), 1):
        pool.append(whole_rows(trial.geometry, rng.permutation(other), trial.seed + number, EACH))

    subject = trial.open()
    ledgers = [Ledger(trial, subject, seed=number) for number in range(2)]
    buffers = ledgers[0].arguments(first)

    def refilled(name: str, tensor: Tensor) -> Tensor:
        buffers[name].data[: len(tensor)] = tensor
        return buffers[name] if len(tensor) == len(buffers[name]) else buffers[name][: len(tensor)]

    for step in range(calls):
        trial.check.step = step
        ledger, manner = ledgers[int(rng.integers(2))], step // 8 % 3
        rows = pool[step % 4 if manner == 0 else int(rng.integers(len(pool)))]
        ledger.subject = subject
        ledger.add(rows, *([refilled] if manner < 2 else []))
        if len(ledger.added) == EACH:
            ledger.judge()
            ledgers[ledgers.index(ledger)] = Ledger(trial, subject, seed=step)
        if step == calls - 6:
            trial.close(subject)
            subject = trial.open()
        trial.tick()
    for ledger in ledgers:
        ledger.judge()
