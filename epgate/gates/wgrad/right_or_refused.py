"""Is unusual input answered correctly, or refused with the buffer intact?"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext, SubjectError
from epgate.gates.experts.sizes import oblong, small
from epgate.gates.experts.views import VIEWS
from epgate.gates.wgrad.accumulation import counts_of
from epgate.gates.wgrad.ledger import Ledger, Rows, whole_rows

GAP = 2.0**-40  # between the rows of a view; small, so that any addition shows
TAILS = (1, 37)


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for name in ("grad_rows", "act_rows", "offsets", "out"):
        yield setting.case(f"views of {name}", None, oblong(setting, 24), viewed=name)
    yield setting.case("views of out, H = I", None, small(setting, 24), viewed="out")
    yield setting.case("other input", None, oblong(setting, 24))


def run(trial: RankContext) -> None:
    subject, counts = trial.open(), counts_of(trial)
    rows = whole_rows(trial.geometry, counts, trial.seed)
    if name := trial.params.get("viewed"):
        for layout, view in VIEWS.items():
            _attempt(Ledger(trial, subject), f"{name} as {layout}", rows, name, view)
        return
    _attempt(Ledger(trial, subject), "int64 offsets", rows, "offsets", Tensor.long)
    _attempt(
        Ledger(trial, subject), "more rows than max_tokens allows", whole_rows(trial.geometry, 3 * counts, trial.seed)
    )
    # A padded buffer: what lies past the last offset is no expert's, whether the last one has rows or not.
    counts = counts // 2
    for last, tail, value in ((3, TAILS[0], 1.0), (3, TAILS[1], float("nan")), (0, TAILS[1], float("nan"))):
        counts[-1] = last
        short = whole_rows(trial.geometry, counts, trial.seed)
        grad, act = (torch.cat([part, part.new_full((tail, part.shape[1]), value)]) for part in (short.grad, short.act))
        _attempt(Ledger(trial, subject), "rows past the last offset", replace(short, grad=grad, act=act))


def _attempt(
    ledger: Ledger, what: str, rows: Rows, name: str = "", view: Callable[[Tensor], Tensor] = Tensor.detach
) -> None:
    trial = ledger.trial
    if name == "out":
        ledger.out = view(ledger.out)
        # Finite, since adding to NaN would leave no trace.
        _storage(ledger.out).nan_to_num_(GAP)
    try:
        ledger.add(rows, lambda which, tensor: view(tensor) if which == name else tensor)
    except SubjectError as error:
        required = "required the right answer, or a refusal: ValueError, TypeError or NotImplementedError"
        if trial.check.that("backward", error.is_refusal, f"given {what}: raised {error}; {required}", "refusal"):
            trial.notes.add(f"refuses {what}")
    ledger.judge(what)
    if name == "out":
        gaps = _storage(ledger.out).clone()
        gaps.as_strided(ledger.out.shape, ledger.out.stride(), ledger.out.storage_offset()).fill_(GAP)
        trial.check.that("backward", bool((gaps == GAP).all()), f"given {what}: a write outside the view")


def _storage(view: Tensor) -> Tensor:
    return view.new_empty(0).set_(view.untyped_storage())
