"""Does the same call give the same bytes every time, whatever other experts' rows hold?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import axes
from epgate.gates.core.context import RankContext
from epgate.gates.experts.determinism import ADVICE, REPEATS
from epgate.gates.experts.sizes import oblong
from epgate.gates.wgrad.ledger import ORDINARY_UNIT, Ledger, ordinary_rows

ROWS = 4096  # half of them one expert's: enough for a kernel to split the sum


def cases(setting: CaseBuilder) -> Iterator[Case]:
    yield setting.case(f"{REPEATS} times", None, oblong(setting, ROWS // 4))


def run(trial: RankContext) -> None:
    geometry = trial.geometry
    counts = geometry.max_tokens * geometry.top_k >> np.minimum(np.arange(1, geometry.experts + 1), 62)
    rows, subject = ordinary_rows(geometry, counts, trial.seed), trial.open()
    odd = (torch.arange(len(counts)) % 2 == 1).repeat_interleave(torch.from_numpy(counts))[:, None]
    first = None
    for repeat in range(REPEATS):
        trial.check.step, last = repeat, repeat == REPEATS - 1
        ledger = Ledger(trial, trial.open() if last else subject, ORDINARY_UNIT)
        ledger.add(replace(rows, grad=torch.where(odd, rows.grad * 1024, rows.grad)) if last else rows)
        if first is None:
            first = ledger.out.clone()
            ledger.judge()
            continue
        kept = slice(None, None, 2 if last else 1)
        what = "out, with other values in other experts' rows," if last else "out, on repeating the call,"
        where = axes("even expert" if last else "expert", "row", "column")
        trial.check.bits("backward", what, ledger.out[kept], first[kept], where, explain=lambda _: ADVICE)
