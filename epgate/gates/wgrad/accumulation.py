"""Does each expert's slice end as its starting value plus every microbatch's gradient, exactly?"""

import numpy as np

from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance, batch_of
from epgate.gates.experts import forward
from epgate.gates.wgrad.batch import MICROBATCHES

cases = forward.cases


def run(context: RankContext) -> None:
    instance, routes, call = Instance(context), batch_of(context.spec).routes, None
    for number in range(MICROBATCHES):
        batch = batch_of(context.spec.reseeded(number), routes=routes)
        if number == MICROBATCHES - 1:  # a shorter one, which leaves more experts idle
            half = len(batch.weights) // 2
            batch = batch.take(np.arange(half), np.array([half]))
        call = instance.call(batch, after=call).run(oracle=number == MICROBATCHES - 1)
        context.tick()
