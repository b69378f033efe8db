"""Can several dispatches wait for their combines, which then come in any order?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.inputs.sizes import at_most


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for order in ([0, 1], [1, 0], [1, 2, 0]):
        yield builder.case(f"combined in the order {order}", sizes=at_most(builder, 128), order=order)


def run(context: RankContext) -> None:
    instance, order = Instance(context), context.params["order"]
    calls = [instance.call(batch_of(context.spec.reseeded(n)), wants=len(order) > 2) for n in range(len(order))]
    dispatches, combines = zip(*(call.stages() for call in calls), strict=True)
    for stage in (*dispatches, *(combines[number] for number in order)):
        stage()
    for call in calls:
        if call.wants:
            call.backward()
    for call in calls:
        call.judge()
