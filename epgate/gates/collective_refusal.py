"""When one rank's input is bad, do all ranks refuse, and is the transport fit for use afterwards?"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from epgate.gates.batch import sharp_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.round_trip import fly
from epgate.gates.transport_flight import TransportFlight

WRONGS: dict[str, Callable[[Tensor], Tensor]] = {
    "x": lambda x: x.float(),
    "expert_ids": lambda ids: torch.full_like(ids, 2**20),
    "weights": lambda weights: weights.flatten(),
    "rows": lambda rows: torch.cat([rows, rows.new_zeros(1, rows.shape[1])]),
}


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for number, name in enumerate(WRONGS):
        rank = -number % setting.world
        yield setting.case(f"bad {name} on rank {rank} alone", name=name, rank=rank)


def run(trial: RankContext) -> None:
    subject, batch, bad = trial.open(), sharp_batch(trial.scene), trial.params["name"]
    flight = TransportFlight(trial, subject, batch)
    if trial.rank == trial.params["rank"]:
        flight.present = lambda name, tensor: WRONGS[name](tensor) if name == bad else tensor
    if bad == "rows":
        flight.dispatch()
        function, inputs = flight.combine_call()
    else:
        function, inputs = subject.dispatch, flight.dispatch_inputs()
    if not trial.refuses("combine" if bad == "rows" else "dispatch", trial.case.label, function, **inputs):
        raise Abandoned
    fly(TransportFlight(trial, subject, batch))
