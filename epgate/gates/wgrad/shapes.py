"""Is a buffer of another logical shape refused, before a byte of it is written?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts.sizes import oblong
from epgate.gates.wgrad.accumulation import counts_of
from epgate.gates.wgrad.accumulator import Accumulator
from epgate.gates.wgrad.ledger import Ledger, whole_rows

WRONG = ("[E,I,H]", "a transposed view of [E,H,I]", "[H,E,I]", "[E,H,2I]")


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for shape in WRONG:
        yield setting.case(f"out as {shape}", None, oblong(setting, 24), shape=shape)


def run(trial: RankContext) -> None:
    geometry, label = trial.geometry, trial.params["shape"]
    e, h, i = geometry.experts, geometry.hidden, geometry.intermediate
    stored = dict(zip(WRONG, ((e, i, h), (e, h, i), (h, e, i), (e, h, 2 * i)), strict=True))[label]
    buffer = Accumulator(stored, 1.0, trial.seed, trial.device)
    out = buffer.tensor.transpose(1, 2) if label == WRONG[1] else buffer.tensor
    ledger, rows = Ledger(trial, trial.open()), whole_rows(geometry, counts_of(trial), trial.seed)
    what = f"out of shape {list(out.shape)}, where {[e, h, i]} is due,"
    trial.refuses("backward", what, lambda *inputs: ledger.subject.accumulate(*inputs, out), **ledger.arguments(rows))
    buffer.check_intact(trial.check, "out")
    # A refusal leaves the instance usable.
    ledger.add(rows)
    ledger.judge()
