"""Names what went wrong in a dispatch. It runs only after a comparison has failed, and decides nothing."""

from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import show
from epgate.gates.core.chunks import Ints
from epgate.gates.core.snapshot import raw
from epgate.gates.inputs.routing import Routes

_MOST_CANDIDATES = 2048


def explain_unknown_row(
    row: Tensor, place: str, candidates: Ints, rows_of: Callable[[Ints], Tensor], routes: Routes
) -> str:
    """For a row that is no token's. `candidates` are the tokens that are missing."""
    if not len(candidates):
        return f"stray row: {place} is no token's, and padding must be labelled -1"
    rows = rows_of(candidates[:_MOST_CANDIDATES])
    differs = raw(rows) != raw(row)
    best = int(differs.sum(dim=1).argmin())
    column = int(differs[best].to(torch.uint8).argmax())
    return (
        f"changed row: {place} is nearest to {routes.name(candidates[best])}, but column {column} is actual "
        f"{show(row[column])}, expected {show(rows[best, column])}; "
        f"{int(differs[best].sum())} of {len(row)} columns differ"
    )


def missing_tokens(seen: Counter[tuple[int, int]], due: Counter[tuple[int, int]], expert: int) -> Ints:
    """Those that this expert lacks, or else that any does. The counters are of (token, expert)."""
    missing = list(due - seen)
    return np.array([token for token, other in missing if other == expert] or [token for token, _ in missing], np.int64)


def explain_routes(seen: Counter[tuple[int, int]], due: Counter[tuple[int, int]], routes: Routes) -> str:
    """For rows that are all some token's."""
    missing = due - seen
    for token, expert in seen - due:
        name = routes.name(token)
        if (token, expert) in due:
            return f"duplicated row: {name} arrived {seen[token, expert]} times for expert {expert}"
        if instead := [other for same, other in missing if same == token]:
            return f"swapped row: {name} arrived for expert {expert}, expected expert {instead[0]}"
        return f"misdelivered row: {name} arrived for expert {expert}, which it is not due for here"
    token, expert = next(iter(missing))
    return f"lost row: {routes.name(token)} never reached expert {expert}"
