"""Are expert weights of the transposed shape rejected, and not read as though they had the right one?"""

from collections.abc import Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext, SubjectError
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.sizes import oblong
from epgate.gates.experts.whole import whole_problem
from epgate.oracles.experts import EXPERT_WEIGHTS


def cases(setting: CaseBuilder) -> Iterator[Case]:
    for name in EXPERT_WEIGHTS:
        yield setting.case(f"{name} transposed", None, oblong(setting, 24), transposed=name)


def run(trial: RankContext) -> None:
    bench, name = Bench(trial), trial.params["transposed"]
    problem = whole_problem(trial.geometry, bench.routes(), trial.seed)
    call = Call(bench, problem)
    due = list(call.inputs[name].shape)
    call.inputs[name] = call.inputs[name].mT.contiguous()
    what = f"{name} of shape {list(call.inputs[name].shape)}, where {due} is due,"
    try:
        call.forward()
        trial.check.that("experts", False, f"{what} was accepted; required an error", "refusal")
    except SubjectError as error:
        # PyTorch's own shape errors are RuntimeErrors, and protect the caller just as well.
        rejected = error.is_refusal or isinstance(error.cause, RuntimeError)
        trial.check.that("experts", rejected, f"{what} raised {error}; required a refusal", "refusal")
    Call(bench, problem).solve()
