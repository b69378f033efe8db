"""Do two instances keep apart, as two layers must, and does a new one work after another is closed?"""

from collections.abc import Iterator
from typing import Any

from epgate.gates.batch import sharp_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.flight import Flight
from epgate.gates.round_trip import fly, new_flight


def cases(setting: CaseBuilder) -> Iterator[Case]:
    yield setting.case("open, open, close, reopen")


def run(trial: RankContext) -> None:
    flights: list[Flight] = []

    def use(subject: Any) -> None:
        trial.check.step += 1
        flights.append(fly(new_flight(trial, subject, sharp_batch(trial.scene.reseeded(trial.check.step)))))
        trial.tick()

    first = trial.open()
    use(first)
    second = trial.open()
    use(second)
    use(first)
    trial.close(first)
    use(second)
    trial.close(second)
    use(trial.open())
    for flight in flights:
        flight.recheck()
