"""Does every bit and the whole exponent range count, and does NaN stay where it was put?

What an extreme value is depends on the kind, so each driver supplies the cases.
"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.driver import batch_of, driver_of, run_case

batch, run = batch_of, run_case


def cases(builder: CaseBuilder) -> Iterator[Case]:
    return driver_of(builder.declared.kind).own_cases("payload", builder)
