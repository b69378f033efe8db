"""From the elements on which two subjects differ to one token, few slots and one column."""

import torch
from torch import Tensor

from epgate.gates.core.check import show
from epgate.gates.identify.tokens import Tokens
from epgate.harness.identify.results import Number, Output, Slot, SmallestInput

MOST_CANDIDATES = 3


def number(value: Tensor) -> Number:
    bits, text = show(value).split()
    return Number(bits, text.strip("()"))


def candidates(tokens: Tokens, differs: Tensor) -> list[tuple[int, int]]:
    """A (token, column) for each of the smallest numbers of active slots at which `differs` [T,H] holds."""
    sizes, found = tokens.active.sum(dim=1), []
    for size in sizes[differs.any(dim=1)].unique()[:MOST_CANDIDATES]:
        token, column = (differs & (sizes == size)[:, None]).nonzero(as_tuple=True)
        # Ordinary magnitudes read best, and a zero term is a slot that plays no part.
        terms = tokens.terms[token, :, column % tokens.terms.shape[2]].double()
        oddness = (terms.abs().log2().abs().nan_to_num(posinf=200.0) * tokens.active[token]).sum(dim=1)
        best = int(torch.argmin(oddness.floor()))
        found.append((int(token[best]), int(column[best])))
    return found


def witness(
    tokens: Tokens, token: int, column: int, outputs: list[tuple[int, Tensor]], confirmed: bool
) -> SmallestInput:
    terms = tokens.terms[token, :, column % tokens.terms.shape[2]]
    slots = [
        Slot(slot, int(tokens.ids[token, slot]), number(tokens.weights[token, slot]), number(terms[slot]))
        for slot in tokens.active[token].nonzero().flatten().tolist()
    ]
    return SmallestInput(column, slots, [Output(rank, number(value)) for rank, value in outputs], confirmed)
