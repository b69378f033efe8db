"""Keeps idle ranks off a shared GPU while a busy rank checks its rows.

Ranks on one GPU get equal turns, and a collective that waits for a peer spins through its own. So a rank that holds
most of the rows would check them at 1/R of the GPU's speed. The others wait on the host instead.
"""

from contextlib import suppress
from datetime import timedelta

import numpy as np
from torch.distributed.distributed_c10d import _get_default_store

from epgate.gates.core.chunks import Ints
from epgate.gates.core.context import RankContext

LEAST_ELEMENTS = 2**28  # on the busiest rank. Smaller cases never wait, since waiting could hide a race
MOST_SECONDS = 15.0  # the wait only saves time, so giving up decides nothing


def busy_ranks(context: RankContext, elements: Ints) -> list[int]:
    """The ranks to wait for, given the elements that each receives: none if the load is small or nearly even."""
    if not context.shared_gpu or elements.max() < max(LEAST_ELEMENTS, 1.5 * elements.mean()):
        return []
    return [int(rank) for rank in np.flatnonzero(elements > elements.mean())]


def wait_for(context: RankContext, ranks: list[int], stage: str) -> None:
    """Return once these ranks have done their checks of `stage` in this step."""
    if not ranks:
        return
    store, prefix = _get_default_store(), f"turn/{context.seed}/{context.check.step}/{stage}"
    if context.rank in ranks:
        context.settle(stage)
        store.set(f"{prefix}/{context.rank}", "")
    with suppress(RuntimeError):
        store.wait([f"{prefix}/{rank}" for rank in ranks], timedelta(seconds=MOST_SECONDS))
