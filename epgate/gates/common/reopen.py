"""Do two instances keep apart, as two layers must, and does a new one work after another is closed?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of, driver_of


def cases(builder: CaseBuilder) -> Iterator[Case]:
    yield builder.case("open, open, close, reopen", sizes=driver_of(builder.declared.kind).sizes("reopen", builder))


def run(context: RankContext) -> None:
    calls = []

    def use(instance: Instance) -> None:
        context.check.step += 1
        calls.append(instance.call(batch_of(context.spec.reseeded(context.check.step))).run())
        context.tick()

    first = Instance(context)
    use(first)
    second = Instance(context)
    use(second)
    use(first)
    first.close()
    use(second)
    second.close()
    use(Instance(context))
    for call in calls:
        call.recheck()
