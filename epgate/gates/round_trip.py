"""The name that a released gate imports from here."""

from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.batch import Batch


def round_trip(context: RankContext, batch: Batch) -> None:
    """One checked call. The case's `wants` name the gradients to take; there "rows" stands for x too."""
    wants = context.params.get("wants", False)
    if not isinstance(wants, bool) and "rows" in wants:
        wants = [*wants, "x"]
    Instance(context).call(batch, wants).run()
