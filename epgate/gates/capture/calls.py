"""One call on real tensors. Sums and routers have bounds that suit any values; experts and blocks need their own."""

from epgate.gates.block.batch import BlockBatch
from epgate.gates.capture.block import CapturedBlockCall
from epgate.gates.capture.experts import CapturedExpertCall
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.inputs.batch import Batch


def run_captured(context: RankContext, batch: Batch) -> None:
    instance = Instance(context)
    wants = instance.gradients(context.params.get("wants", False))
    if isinstance(batch, ExpertBatch):
        CapturedExpertCall(instance, batch, wants).run()
    elif isinstance(batch, BlockBatch):
        CapturedBlockCall(instance, batch, wants).run()
    else:
        instance.call(batch, wants).run()
