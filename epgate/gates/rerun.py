"""Does the same input give the same bytes, gradients included?"""

from collections.abc import Iterator

from epgate.gates.batch import witness_batch
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes
from epgate.gates.core.context import RankContext
from epgate.gates.round_trip import fly, gradients_if_any, new_flight


def cases(setting: CaseBuilder) -> Iterator[Case]:
    yield setting.case("twice")


def run(trial: RankContext) -> None:
    # Cancellation turns any change of order into a change of bits.
    subject, batch = trial.open(), witness_batch(trial.scene, "cancelling")
    first, second = (fly(new_flight(trial, subject, batch, gradients_if_any(trial))) for _ in range(2))
    hint = 'If that is meant, declare limits = {"deterministic": False}'
    trial.check.bits("combine", "the rerun's output", second.out, first.out, first.at_token, explain=lambda _: hint)
    first.recheck()  # or one reused buffer would be compared with itself
    for name in first.gradients.keys() & second.gradients.keys():
        pair = second.gradients[name], first.gradients[name]
        trial.check.bits(
            "backward", f"the rerun's gradient of {name}", *pair, axes("row", "column"), explain=lambda _: hint
        )
