"""Does the whole exponent range get through, and does NaN in one expert's rows stay in that expert's slice?"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts.sizes import oblong
from epgate.gates.wgrad.accumulation import counts_of
from epgate.gates.wgrad.ledger import Ledger, whole_rows

SCALES = {"large values": 2.0**30, "small values": 2.0**-45}  # of each factor: far outside FP16 and FP8


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for label in (*SCALES, "NaN in grad_rows", "NaN in act_rows"):
        yield setting.case(label, None, oblong(setting, 24), payload=label)


def run(trial: RankContext) -> None:
    label, counts = trial.params["payload"], counts_of(trial)
    scale = SCALES.get(label, 1.0)
    ledger, rows = Ledger(trial, trial.open(), scale**2), whole_rows(trial.geometry, counts, trial.seed, scale=scale)
    if label not in SCALES:
        # Every third expert, the first included: its neighbours' tiles overlap its rows, and padding copies row 0.
        poisoned = (torch.arange(len(counts)) % 3 == 0).repeat_interleave(torch.from_numpy(counts))[:, None]
        name = "grad" if "grad" in label else "act"
        rows = replace(rows, **{name: getattr(rows, name).masked_fill(poisoned, float("nan"))})
    ledger.add(rows)
    ledger.judge()
