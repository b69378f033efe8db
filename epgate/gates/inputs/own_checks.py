"""The gates that ask more of a batch than one plain call does, and can ask it of a saved one.

Each has `batches(spec)`, those of a case that may fail on their own, and `run_on(context, batch)`.
"""

from types import ModuleType

from epgate.gates.common import rerun, right_or_refused
from epgate.gates.experts import activation, arithmetic

# By the name in a saved case's `checked_by`.
OWN_CHECKS: dict[str, ModuleType] = {
    "activation": activation,
    "arithmetic": arithmetic,
    "rerun": rerun,
    "right-or-refused": right_or_refused,
}
