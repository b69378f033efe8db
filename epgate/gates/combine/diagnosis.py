"""Names the usual causes of a wrong weighted sum. It runs only after a comparison has failed, and decides nothing."""

from dataclasses import replace

import torch
from torch import Tensor

from epgate.gates.core.diagnosis import explain_values, first_row
from epgate.gates.core.snapshot import raw
from epgate.oracles import bounds
from epgate.oracles.combine import KNOWN, Known, Slots, any_order, narrowed
from epgate.subjects.declaration import Declaration

_LIMIT = 'limits = {"fp32_routing_weights": False}'
NARROWS = f"If routing weights are narrowed to BF16 on purpose, declare {_LIMIT}"
_MOST_TOKENS, _MOST_COLUMNS = 16, 128  # that every known program is tried on


def explain_sum(got: Tensor, wrong: Tensor, slots: Slots, earlier: Tensor | None, declared: Declaration) -> str:
    """Why a combine's output [T,H] is wrong. The slots have the weights that the subject was given."""
    products = slots.products()
    exact, size = products.sum(dim=1), products.abs().sum(dim=1)
    loose = size * bounds.growth(bf16=products.shape[1] + 2) + products.shape[1] * bounds.BF16_TINY
    token = first_row(wrong)
    error = got.double() - exact
    if (error.abs() <= loose)[wrong].all():
        return f"Rounding only{_which_program(got, wrong, slots, declared)}"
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


def lines_for(program: Known) -> list[str]:
    """The class attributes that declare it."""
    return [f'reduction = "{program.reduction}"', *[_LIMIT] * program.narrows]


def _which_program(got: Tensor, wrong: Tensor, slots: Slots, declared: Declaration) -> str:
    """The least change of declaration under which some of the wrong outputs, and their neighbours, are right."""
    tokens = wrong.any(dim=1).nonzero().flatten()[:_MOST_TOKENS]
    columns = wrong[tokens].sum(dim=0).argsort(descending=True, stable=True)[:_MOST_COLUMNS]
    some = Slots(slots.terms[tokens][:, :, columns], slots.weights[tokens], slots.ids[tokens], slots.ranks[tokens])
    got, narrows = got[tokens][:, columns], not declared.limits.fp32_routing_weights
    if _fits(got, some, declared.reduction, not narrows):
        if narrows:
            return f", consistent with FP32 weights, although it declares {_LIMIT}"
        return f", consistent with BF16 weights. If that is meant, declare {_LIMIT}"
    fits = [program for program in KNOWN if _fits(got, some, program.reduction, program.narrows)]
    if not fits:
        return ""
    # Programs that have a name are those that real code is known to run.
    best = min(fits, key=lambda program: (program.narrows != narrows, "+" in program.reduction))
    others = f". {len(fits) - 1} more fit this case, and `epgate identify` tells them apart" * (len(fits) > 1)
    return f", consistent with {best}. If that is meant, declare {' and '.join(lines_for(best))}{others}"


def _fits(got: Tensor, slots: Slots, reduction: str, narrows: bool) -> bool:
    if reduction != "any_order":
        return torch.equal(raw(Known(reduction, narrows)(slots)), raw(got))
    exact, slack = any_order(replace(slots, weights=narrowed(slots.weights)) if narrows else slots)
    return bool(((got >= (exact - slack).bfloat16()) & (got <= (exact + slack).bfloat16())).all())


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
