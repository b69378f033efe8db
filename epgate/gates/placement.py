"""Where each expert lives: on rank e // (E // R), unless the subject's `expert_ranks` says otherwise."""

from typing import Any

import numpy as np

from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.routing import Ints


def expert_ranks(trial: RankContext, subject: Any) -> Ints:
    """[E]"""
    blocks = np.arange(trial.geometry.experts) // (trial.geometry.experts // trial.world)
    declared = getattr(subject, "expert_ranks", None)
    if declared is None:
        return blocks
    ranks = trial.call("setup", lambda: np.array([int(rank) for rank in declared]))
    if not np.array_equal(np.sort(ranks), blocks):
        trial.check.fail("setup", "expert_ranks must give the rank of each of the E experts, E/R to every rank")
        raise Abandoned
    return ranks


def place(trial: RankContext, subject: Any, ids: Ints, literal: bool) -> tuple[Ints, Ints]:
    """The ids to send, and each one's rank; -1 for both on an inactive slot.

    A built-in routing is about ranks, so unless ids are `literal` they are renamed to suit the placement.
    """
    ranks = expert_ranks(trial, subject)
    if not literal:
        ids = np.append(np.argsort(ranks, kind="stable"), -1)[ids]
    return ids, np.append(ranks, -1)[ids]
