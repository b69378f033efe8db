"""Are gradients right as trainers take them: several passes live, recomputed, partly frozen, after an update?"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils import checkpoint

from epgate.gates.core.call import Call
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of, driver_of
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.views import Refilled

B = TypeVar("B", bound=Batch)


def cases(builder: CaseBuilder) -> Iterator[Case]:
    sizes = driver_of(builder.declared.kind).sizes("microbatches", builder)
    for label in list(_SCHEDULES)[: None if builder.routing == "balanced" else 2]:
        yield builder.case(label, sizes=sizes, schedule=label)


def run(context: RankContext) -> None:
    _SCHEDULES[context.params["schedule"]](Instance(context), batch_of(context.spec))


def split(batch: B) -> list[B]:
    """Three microbatches. Two have one shape, as a buffer that is kept between calls would need."""
    counts = batch.routes.counts
    rank = np.repeat(np.arange(len(counts)), counts)
    place = np.arange(len(rank)) - (np.cumsum(counts) - counts)[rank]
    part = np.where(place < counts[rank] * 3 // 8 * 2, place % 2, 2)
    return [
        batch.take(np.flatnonzero(part == n), np.bincount(rank[part == n], minlength=len(counts))) for n in range(3)
    ]


def _live(instance: Instance, batch: Batch) -> None:
    """One instance serves two layers. All six forward passes come first, and the backward ones in the order of
    neither a queue nor a stack."""
    calls: list[Call[Any]] = []
    for pair in zip(split(batch), split(batch_of(instance.spec.reseeded(0))), strict=True):
        for layer, part in enumerate(pair):
            calls.append(instance.call(part, wants=True, after=calls[layer] if len(calls) > 1 else None).forward())
    for number in (2, 0, 5, 3, 4, 1):
        calls[number].backward()
    for call in calls:
        call.judge()


def recomputed(call: Call[Any], reentrant: bool, between: Iterable[Batch] = ()) -> None:
    """Both passes of a call under activation checkpointing, with other batches' forward passes `between`."""
    call.inspect = False

    def block(one: Tensor) -> Tensor:
        # The last step saves a tensor, so every rank starts its recompute at the same point.
        return call.forward().out * one

    one = torch.ones((), dtype=torch.bfloat16, device=call.device, requires_grad=reentrant)
    with checkpoint.set_checkpoint_early_stop(False):
        out: Tensor = checkpoint.checkpoint(block, one, use_reentrant=reentrant, preserve_rng_state=True)
    call.compare()
    for batch in between:
        call.instance.call(batch).run()
    call.backward(out).judge()


def _recomputed(reentrant: bool, instance: Instance, batch: Batch) -> None:
    # Whatever the subject kept outside autograd is another call's by the time of the backward pass.
    recomputed(instance.call(batch, wants=True), reentrant, () if reentrant else list(batch.variants())[1:3])


def _updated(instance: Instance, batch: Batch) -> None:
    """The same leaves serve step after step. The gradients of earlier steps must not change."""
    buffers, calls = Refilled(), []
    for instance.check.step, current in enumerate((batch, *batch.variants())):
        calls.append(instance.call(current, wants=True))
        calls[-1].present = buffers
        calls[-1].run()
    for call in calls:
        call.recheck()


def _frozen(instance: Instance, batch: Batch) -> None:
    names = instance.gradients()
    for wants in (*([name] for name in names), *([names[:2], names[2:]] if len(names) > 2 else [])):
        instance.call(batch, wants).run()


_SCHEDULES: dict[str, Callable[[Instance, Batch], None]] = {
    "six microbatches live": _live,
    "activation recompute": partial(_recomputed, False),
    "reentrant recompute": partial(_recomputed, True),
    "inputs updated in place": _updated,
    "some inputs frozen": _frozen,
}
