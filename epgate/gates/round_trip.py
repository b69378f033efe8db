"""One batch there and back, for either kind of subject that sums rows."""

from collections.abc import Collection
from typing import Any

import torch

from epgate.gates.batch import Batch
from epgate.gates.combine_flight import CombineFlight
from epgate.gates.core.context import RankContext, SubjectError
from epgate.gates.flight import BOTH, Flight
from epgate.gates.transport_flight import TransportFlight


def new_flight(trial: RankContext, subject: Any, batch: Batch, wants: Collection[str] = ()) -> Flight:
    return (TransportFlight if trial.declared.kind == "transport" else CombineFlight)(trial, subject, batch, wants)


def fly(flight: Flight) -> Flight:
    flight.dispatch()
    flight.combine()
    if flight.wants:
        flight.backward()
    flight.recheck()
    return flight


def fly_unless_refused(flight: Flight) -> None:
    """For input that a subject need not take. Every rank is given its like, so all refuse or none does."""
    try:
        fly(flight)
    except SubjectError as error:
        if not error.is_refusal:
            raise
        flight.check.count("refusal", 1)
        flight.trial.notes.add(f"refuses: {flight.trial.case.label}")


def gradients_if_any(trial: RankContext) -> Collection[str]:
    return BOTH if trial.declared.limits.backward else ()


def round_trip(trial: RankContext, batch: Batch) -> None:
    """The whole of a simple case. Its `wants` name the gradients to take, where the subject has any."""
    wants = [name for name in trial.params.get("wants", ()) if name in gradients_if_any(trial)]
    flight = new_flight(trial, trial.open(), batch, wants)
    if isinstance(flight, CombineFlight):
        flight.layout = trial.params.get("layout", flight.layout)
    with torch.set_grad_enabled(bool(wants)):  # a server's path may be another than a trainer's
        fly(flight)
