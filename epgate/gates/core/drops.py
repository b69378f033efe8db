"""Holds a subject to its declared capacity, and recognises one that it did not declare."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import Checker
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.routing import Routes
from epgate.oracles.capacity import Load, Mask, Queues
from epgate.oracles.combine import narrowed
from epgate.subjects.declaration import Keeps, Per

# The roundest first, and of those the largest, since a capacity is rounded up.
FACTORS = [step / parts for parts in (4, 20) for step in range(8 * parts, 0, -1)]


def load_of(instance: Instance, routes: Routes, weights: Tensor) -> Load:
    weights = weights if instance.context.declared.limits.fp32_routing_weights else narrowed(weights)
    return Load(routes.ids, weights.numpy(), routes.counts, instance.homes, instance.geometry.max_tokens)


def queues_of(instance: Instance, routes: Routes, weights: Tensor) -> Queues | None:
    """None for a subject with no capacity."""
    capacity = instance.context.declared.limits.capacity
    return Queues(load_of(instance, routes, weights), **capacity.model_dump()) if capacity else None


def held(report: object) -> object:
    """What `dropped` returned, safe from the subject's next call. Reading it now would wait for the device."""
    return report.clone() if isinstance(report, Tensor) else report


def judge_report(check: Checker, queues: Queues, rank: int, span: slice, report: object, free_ties: bool) -> Mask:
    """Check what `dropped` returned on this rank, and give the world's routes that are kept [G,K].

    With `free_ties` a mask settles those among this rank's own routes, and only these are sure to be its choice.
    """
    ids, stage = queues.load.ids, "dispatch"
    if isinstance(report, Tensor) and report.dtype == torch.bool and report.shape == ids[span].shape:
        said, preferred = report.cpu().numpy(), np.ones(ids.shape, bool)
        preferred[span] = ~said
        kept = queues.kept(preferred if free_ties else None)
        check.count("bits", said.size)
        if len(wrong := np.argwhere(said != ((ids >= 0) & ~kept)[span])):
            token, slot = wrong[0]
            expert = ids[span][token, slot]
            due = "it is inactive" if expert < 0 else f"it is to be {'kept' if said[token, slot] else 'dropped'}"
            what = f"dropped() is {said[token, slot]} at token {token}, slot {slot}, expert {expert}, but {due}"
            check.fail(stage, f"{what}; {len(wrong)} of {said.size} differ")
        return kept
    kept, count = queues.kept(), _whole_number(report)
    if count is None or queues.keeps == "any":
        given = f"{report.dtype} {list(report.shape)}" if isinstance(report, Tensor) else type(report).__name__
        required = 'as "keeps" is "any"' if queues.keeps == "any" else "or a whole number"
        check.fail(stage, f"dropped() gave {given}, required a torch.bool mask {list(ids[span].shape)}, {required}")
        return kept
    lost = (ids >= 0) & ~kept
    due_count = int((lost & (queues.load.homes[ids] == rank) if queues.shared else lost[span]).sum())
    which = "for this rank's experts" if queues.shared else "of this rank's tokens"
    check.that(stage, count == due_count, f"dropped() counts {count}, but {due_count} routes {which} are past capacity")
    return kept


def _whole_number(report: object) -> int | None:
    value = report.item() if isinstance(report, Tensor | np.generic) and report.reshape(-1).shape == (1,) else report
    return value if type(value) is int else None


def explain_drops(load: Load, declared: Queues | None, here: Mask, arrived: Mask) -> str:
    """For a rank at which, of the routes `here` [G,K], these `arrived`. It decides nothing."""
    sentences = [_breach(declared, here, arrived)] if declared else []
    if (arrived != here).any() and (fit := next(_fitting(load, here, arrived), None)):
        method = "" if declared else ", and add dropped(self, handle)"
        sentences.append(f"What arrived fits a capacity. {advice(fit, int(fit.lengths(arrived).max()))}{method}")
    return ". ".join(filter(None, sentences))


def advice(fit: Queues, fullest: int) -> str:
    """The declaration of these queues, of which the fullest kept so many routes."""
    size = {"factor": fit.factor} if fit.factor else {"rows": fit.rows}
    line = f"limits = {json.dumps({'capacity': {'per': fit.per, 'keeps': fit.keeps, **size}})}"
    other = f' (or "rows": {fullest} in place of the factor)' if fit.factor else ""
    return f"If that is meant, declare {line}{other}"


def _breach(queues: Queues, here: Mask, arrived: Mask) -> str:
    routed, got = queues.lengths(here), queues.lengths(arrived)
    for queue in np.flatnonzero(got != np.minimum(routed, queues.room))[:1].tolist():
        how = "Past its capacity" if got[queue] > queues.room[queue] else "Dropped too much"
        room = queues.room[queue]
        return f"{how}: {queues.name(queue)} got {got[queue]} of its {routed[queue]} routes, with room for {room}"
    if not _chooses(queues, here, arrived):
        return f'The right number of routes was dropped, but not those that "keeps": "{queues.keeps}" drops'
    return ""


def _fitting(load: Load, here: Mask, arrived: Mask) -> Iterator[Queues]:
    for per in get_args(Per):
        queues = Queues(load, per, "any")
        routed, got = queues.lengths(here), queues.lengths(arrived)
        sizes = [replace(queues, factor=factor) for factor in FACTORS] + [replace(queues, rows=int(got.max()))]
        fits = [one for one in sizes if got.any() and (np.minimum(routed, one.room) == got).all()]
        for sized, keeps in product(fits[:1], get_args(Keeps)):
            if _chooses(one := replace(sized, keeps=keeps), here, arrived):
                yield one


def _chooses(queues: Queues, here: Mask, arrived: Mask) -> bool:
    return bool((queues.kept(None if queues.shared else arrived) == arrived)[here].all())
