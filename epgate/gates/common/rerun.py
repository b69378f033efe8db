"""Does the same input give the same bytes, gradients included?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of, driver_of, run_case
from epgate.gates.core.snapshot import Snapshot
from epgate.gates.inputs.batch import Batch

ADVICE = 'If results may vary, declare limits = {"deterministic": False}'
_FORWARD = {"out": "the output", "expert_ids": "the choice of experts"}


def cases(builder: CaseBuilder) -> Iterator[Case]:
    driver, repeats = driver_of(builder.declared.kind), 5 if builder.routing == "balanced" else 2
    yield builder.case(
        "twice" if repeats == 2 else f"{repeats} times", None, driver.sizes("rerun", builder), repeats=repeats
    )
    yield from driver.own_cases("rerun", builder)


def batches(spec: InputSpec) -> Iterator[Batch]:
    if "repeats" in spec.case.params:
        yield batch_of(spec, "sensitive")


def run(context: RankContext) -> None:
    if "repeats" in context.params:
        run_on(context, next(batches(context.spec)))
    else:
        run_case(context)


def run_on(context: RankContext, batch: Batch) -> None:
    instance, check = Instance(context), context.check
    first = instance.call(batch, wants=True).run()
    stage, kept = first.stage, {name: (result, Snapshot(result)) for name, result in first.results.items()}
    del first  # all but its results may be gigabytes
    for check.step in range(1, context.params["repeats"]):
        if check.step == 4:
            instance.close()
            instance = Instance(context)
        results = instance.call(batch, wants=True).run(oracle=False).results
        for name in kept.keys() & results.keys():
            where, what = (stage, _FORWARD[name]) if name in _FORWARD else ("backward", f"the gradient of {name}")
            check.same(where, f"{what}, on repeating the call,", Snapshot(results[name]), kept[name][1], ADVICE)
        context.tick()
    for name, (result, snapshot) in kept.items():
        check.same(stage, f"the first call's {name}, overwritten by a later call,", Snapshot(result), snapshot)
