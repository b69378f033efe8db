"""Can several dispatches wait for their combines, which then come in any order?"""

from collections.abc import Iterator

from epgate.gates.batch import sharp_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.round_trip import gradients_if_any, new_flight


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for order in ([0, 1], [1, 0], [1, 2, 0]):
        yield setting.case(f"combined in the order {order}", order=order)


def run(trial: RankContext) -> None:
    subject, order = trial.open(), trial.params["order"]
    wants = gradients_if_any(trial) if len(order) > 2 else ()
    flights = [new_flight(trial, subject, sharp_batch(trial.scene.reseeded(n)), wants) for n in range(len(order))]
    for flight in flights:
        flight.dispatch()
    for number in order:
        flights[number].combine()
    for flight in flights:
        if wants:
            flight.backward()
        flight.recheck()
