"""With `overwrite=True`, does each expert's slice end as its gradient alone, and an idle expert's as zeros?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import NAN
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.experts import forward
from epgate.gates.wgrad.driver import WgradCall


def cases(builder: CaseBuilder) -> Iterator[Case]:
    return forward.cases(builder, draws=1)


def run(context: RankContext) -> None:
    """Two optimizer steps on one buffer. The first microbatch of each overwrites it, and the second adds."""
    instance, call = Instance(context), None
    for context.check.step in range(4):
        spec = context.spec.reseeded(context.check.step)
        call = WgradCall(instance, batch_of(spec), call, overwrite=context.check.step % 2 == 0)  # type: ignore[arg-type]
        if context.check.step == 2:  # a buffer that is overwritten need never have been written, and 0 x NaN is NaN
            call.buffer.tensor.fill_(NAN)
        call.run()
        context.tick()
