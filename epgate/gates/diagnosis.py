"""Names the usual shapes of a wrong answer. It runs only after a comparison has failed, and decides nothing."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from epgate.gates.core.check import raw, show
from epgate.oracles import bounds
from epgate.oracles.combine import KNOWN, PROGRAMS, Slots


def _keys(rows: Tensor) -> list[bytes]:
    return [row.tobytes() for row in raw(rows).contiguous().numpy()]


def explain_delivery(
    rows: Tensor,
    experts: list[int],
    world_rows: Tensor,
    due: list[tuple[int, int]],
    names: Sequence[str],
    earlier_rows: Tensor | None,
) -> str:
    """Why real `rows` for `experts` are not the (token, expert) pairs that were `due`."""
    token_of = {key: token for token, key in enumerate(_keys(world_rows))}
    keys = _keys(rows)
    seen = Counter((token_of[key], expert) for key, expert in zip(keys, experts, strict=True) if key in token_of)
    missing, surplus = Counter(due) - seen, seen - Counter(due)
    tally = f"{len(keys)} rows arrived, {len(due)} were due"
    unknown = next((at for at, key in enumerate(keys) if key not in token_of), None)
    if unknown is not None:
        place = f"row {unknown}, for expert {experts[unknown]},"
        if earlier_rows is not None and keys[unknown] in set(_keys(earlier_rows)):
            return f"stale row: {place} holds a token of the previous call; {tally}"
        tokens = [token for token, expert in missing if expert == experts[unknown]] or [token for token, _ in missing]
        if not tokens:
            return f"stray row: {place} is no token's, and padding must be labelled -1; {tally}"
        differs = raw(world_rows[tokens]) != raw(rows[unknown])
        best = int(differs.sum(dim=1).argmin())
        column = int(differs[best].to(torch.uint8).argmax())
        return (
            f"changed row: {place} is nearest to {names[tokens[best]]}, but column {column} is actual "
            f"{show(rows[unknown, column])}, expected {show(world_rows[tokens[best], column])}; "
            f"{int(differs[best].sum())} of {rows.shape[1]} columns differ"
        )
    for token, expert in surplus:
        if (token, expert) in due:
            return f"duplicated row: {names[token]} arrived {seen[token, expert]} times for expert {expert}; {tally}"
        if instead := [other for same, other in missing if same == token]:
            return f"swapped row: {names[token]} arrived for expert {expert}, expected expert {instead[0]}; {tally}"
        return f"misdelivered row: {names[token]} arrived for expert {expert}, which it is not due for here; {tally}"
    token, expert = next(iter(missing))
    return f"lost row: {names[token]} never reached expert {expert}; {tally}"


def explain_values(got: Tensor, want: Tensor, wrong: Tensor) -> str:
    """Shapes that any [n,m] result can have."""
    got, want = got.detach().cpu().double(), want.double()
    bad, good = got[wrong], want[wrong]
    if lost := int((bad.isnan() & good.isfinite()).sum()):
        causes = "unwritten memory, padding, an inactive slot or another token was read, or something overflowed"
        return f"NaN where a number is due, in {lost} of them: {causes}"
    if not good.any():
        return "Not zero, where an exact zero is due" if bad.any() else "Only the sign of zero differs"
    if not bad.any():
        return "Zero where a number is due: lost, or never written"
    ratios = (bad / good)[(good != 0) & good.isfinite()]
    if len(ratios) > 1:
        factor = ratios.median()
        if abs(factor - 1) > 4 * bounds.BF16 and ((ratios / factor - 1).abs() < 4 * bounds.BF16).double().mean() > 0.9:
            return f"Off by a constant factor of {factor:.3g}"
    first = int(wrong.any(dim=1).to(torch.uint8).argmax())
    twins = ((want - got[first]).abs() <= 2 * bounds.BF16 * want.abs()).all(dim=1).nonzero().flatten().tolist()
    if twins and first not in twins:
        return f"Swapped: this row holds the result of row {twins[0]}"
    return ""


def explain_sum(got: Tensor, wrong: Tensor, slots: Slots, earlier: Tensor | None) -> str:
    """Why a combine's output [T,H] is wrong."""
    got = got.detach().cpu()
    products = slots.products()
    exact, size = products.sum(dim=1), products.abs().sum(dim=1)
    loose = size * bounds.growth(bf16=products.shape[1] + 2) + products.shape[1] * bounds.BF16_TINY
    token = int(wrong.any(dim=1).to(torch.uint8).argmax())
    error = got.double() - exact
    if (error.abs() <= loose)[wrong].all():
        return f"Rounding only{_which_program(got[token : token + 1], slots, token)}"
    if earlier is not None and (raw(earlier) == raw(got[token])).all(dim=1).any():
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
