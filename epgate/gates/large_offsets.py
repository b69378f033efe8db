"""Rows that lie more than 2^31 elements into their tensor, where a 32-bit offset wraps round."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.batch import exact_batch
from epgate.gates.combine_flight import CombineFlight
from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.context import NotMeasured, RankContext, SubjectError
from epgate.gates.flight import NAN
from epgate.gates.round_trip import fly, gradients_if_any
from epgate.gates.routing import Ints

LIMIT = 2**31


def cases(setting: CaseBuilder) -> Iterator[Case]:
    # Wide rows are fewer, which spares a subject that keeps a table of them.
    wide, most = setting.width(4096), setting.declared.limits.max_width
    hidden = max(setting.geometry.hidden, wide if most is None or wide <= most else 0)
    yield setting.case("half the rows past 2^31 elements", sizes={"hidden": hidden})


def run(trial: RankContext) -> None:
    batch = exact_batch(InputSpec(trial.case, 1, trial.seed, trial.declared))
    try:
        fly(CombineFlight(trial, _Spread(trial), batch, gradients_if_any(trial)))
    except SubjectError as error:
        if isinstance(error.cause, torch.OutOfMemoryError):
            raise NotMeasured("the GPU has too little free memory for tensors of 2^31 elements") from error
        raise
    finally:
        torch.cuda.empty_cache()


def sample_rows(hidden: int, count: int, seed: int) -> tuple[int, Ints]:
    """A number of rows, and `count` distinct ones: those at each edge, then from either side of the limit in turn."""
    edge = LIMIT // hidden
    total = edge + max(edge // 32, count) + 2
    rng = np.random.default_rng([seed, 31])
    # Half way to the edge is 2^31 bytes.
    edges = [total - 1, 0, edge + 1, edge, edge - 1, edge // 2 + 1, edge // 2]
    below, above = rng.choice(edge, min(count, edge), replace=False), edge + rng.permutation(total - edge)[:count]
    in_turn = np.insert(above, np.arange(len(below)), below).tolist()
    return total, np.array(list(dict.fromkeys([*edges, *in_turn]))[:count], dtype=np.int64)


class _Spread:
    """Hands the subject a flight's rows scattered through one huge tensor of NaN. Gradients come back by autograd."""

    def __init__(self, trial: RankContext) -> None:
        self.trial, self.subject = trial, trial.open()

    def combine(self, rows: Tensor, slot_to_row: Tensor, weights: Tensor) -> Any:
        hidden, active = rows.shape[1], slot_to_row >= 0
        total, chosen = sample_rows(hidden, len(rows), self.trial.seed)
        # Claimed rows choose first, so that they take the edges.
        is_padding = rows.new_ones(len(rows), dtype=torch.int8).index_fill_(0, slot_to_row[active], 0)
        places = torch.from_numpy(chosen).to(rows.device)[is_padding.argsort(stable=True).argsort()]
        huge = rows.new_full((total, hidden), NAN).index_copy_(0, places, rows)
        far = torch.where(active, places[slot_to_row], -1)
        self.trial.notes.add(f"large-offsets: the largest offset was {(int(far.max()) + 1) * hidden - 1} elements")
        before = _contents(huge, places, far)
        out = self.subject.combine(huge, far, weights)
        # This waits for the GPU: a wrapped offset often traps, and that is the subject's doing.
        for name, after in _contents(huge, places, far).items():
            self.trial.check.bits("combine", f"the input {name}, changed by the call,", after, before[name])
        return out


def _contents(huge: Tensor, places: Tensor, far: Tensor) -> dict[str, Tensor]:
    """Enough to show any change, with no second huge tensor: each other row is one value throughout."""
    bits = huge.detach().view(torch.int16)
    return {
        "rows": bits[places],
        "rows, by each one's least and greatest bits": torch.stack([bits.amin(dim=1), bits.amax(dim=1)], dim=1),
        "slot_to_row": far.clone(),
    }
