"""The driver for a transport."""

from collections.abc import Collection
from typing import Any

from epgate.gates.combine.sums import OF_IDS, OF_ROWS, OF_WEIGHTS, SumDriver
from epgate.gates.core.driver import Instance
from epgate.gates.inputs.scripted import ScriptedBatch
from epgate.gates.transport.call import TransportCall
from epgate.gates.transport.token_rows import TokenRowsCall
from epgate.subjects.declaration import TOKEN_ROWS


class TransportDriver(SumDriver):
    arguments = {"x": "rows", "expert_ids": "ids", "weights": "weights", "rows": "rows"}
    differentiable = ("x", "weights")
    must_refuse = {
        "x": (*OF_ROWS, "one row short"),
        "expert_ids": OF_IDS,
        "weights": OF_WEIGHTS,
        "expert_ids and weights": ("transposed",),
        "rows": ("transposed", "one row too long", "twice as wide", "as FP32"),
    }

    def call(self, instance: Instance, batch: ScriptedBatch, wants: Collection[str], after: Any) -> TransportCall:
        by_token = TOKEN_ROWS in instance.context.declared.features
        return (TokenRowsCall if by_token else TransportCall)(instance, batch, wants)


DRIVER = TransportDriver()
