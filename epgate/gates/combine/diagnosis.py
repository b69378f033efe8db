"""Names the usual causes of a wrong weighted sum. It runs only after a comparison has failed, and decides nothing."""

import torch
from torch import Tensor

from epgate.gates.core.diagnosis import explain_values, first_row
from epgate.gates.core.snapshot import raw
from epgate.oracles import bounds
from epgate.oracles.combine import KNOWN, PROGRAMS, Slots


def explain_sum(got: Tensor, wrong: Tensor, slots: Slots, earlier: Tensor | None) -> str:
    """Why a combine's output [T,H] is wrong."""
    products = slots.products()
    exact, size = products.sum(dim=1), products.abs().sum(dim=1)
    loose = size * bounds.growth(bf16=products.shape[1] + 2) + products.shape[1] * bounds.BF16_TINY
    token = first_row(wrong)
    error = got.double() - exact
    if (error.abs() <= loose)[wrong].all():
        return f"Rounding only{_which_program(got[token : token + 1], slots, token)}"
    if earlier is not None and (raw(earlier).cpu() == raw(got[token])).all(dim=1).any():
        return "Stale: this row is a result of the previous call"
    if cause := explain_values(got, exact, wrong):
        return cause
    for sign, verdict in ((-1, "Lost"), (1, "Duplicated")):
        fits = ((error[token] - sign * products[token]).abs() <= loose[token]).all(dim=1).nonzero().flatten().tolist()
        if fits:
            return f"{verdict} row: slot {fits[0]}, for expert {int(slots.ids[token, fits[0]])}"
    return _which_weights(got[token], slots, token, loose[token]) or explain_values(
        got[token : token + 1], exact[token : token + 1], wrong[token : token + 1]
    )


def _which_program(got: Tensor, slots: Slots, token: int) -> str:
    at = slice(token, token + 1)
    one = Slots(slots.terms[at], slots.weights[at], slots.ids[at], slots.ranks[at])
    fit = next((program for program in KNOWN if torch.equal(raw(program(one)), raw(got))), None)
    name = next((f' (reduction = "{name}")' for name, program in PROGRAMS.items() if program is fit), "")
    return f", consistent with {fit}{name}" if fit else ""


def _which_weights(got: Tensor, slots: Slots, token: int, loose: Tensor) -> str:
    active = slots.ids[token] >= 0
    terms = slots.terms[token, active].double().T
    if not (0 < terms.shape[1] < terms.shape[0] and terms.isfinite().all() and got.isfinite().all()):
        return ""
    used = torch.linalg.lstsq(terms, got.double()[:, None]).solution[:, 0]
    if not ((terms @ used - got.double()).abs() <= loose).all():
        return ""
    actual, expected = (" ".join(f"{w:.2g}" for w in ws.tolist()) for ws in (used, slots.weights[token, active]))
    return f"The right rows with the wrong weights: about [{actual}], expected [{expected}]"
