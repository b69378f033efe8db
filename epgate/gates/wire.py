"""What bytes a dispatched row must have, for each declared `wire`."""

import torch
from torch import Tensor

from epgate.gates.trial import Trial


def encode(wire: str, x: Tensor) -> Tensor:
    """The rows that tokens `x` [n,H] must arrive as."""
    return x


def arrived(trial: Trial, rows: object, count: int) -> Tensor | None:
    """What dispatch returned as `rows`, in `encode`'s form on the CPU; None, with a finding, if it is malformed."""
    if trial.check.tensor("dispatch", "rows", rows, (count, trial.geometry.hidden), torch.bfloat16):
        return rows.detach().cpu()
    return None
