"""Does the same call give the same bytes every time, gradients included?"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.sizes import small
from epgate.gates.experts.touchy import touchy_problem

TOKENS = 320  # in the world: several tiles for one expert, so that atomic additions can race
REPEATS = 5
ADVICE = 'If results may vary, declare limits = {"deterministic": False}'


def cases(setting: CaseBuilder) -> Iterator[Case]:
    yield setting.case(f"{REPEATS} times", None, small(setting, TOKENS // setting.world))


def run(trial: RankContext) -> None:
    bench, tokens = Bench(trial), trial.geometry.max_tokens
    problem = touchy_problem(trial.geometry, tokens * bench.world, trial.seed)
    problem = problem.subset(np.arange(len(problem.x)), np.full(bench.world, tokens))
    first: dict[str, Tensor] = {}
    for repeat in range(REPEATS):
        trial.check.step = repeat
        if repeat == REPEATS - 1:
            trial.close(bench.subject)
            bench = Bench(trial)
        call = Call(bench, problem, bench.gradients_if_any()).forward()
        results = {"the output": call.out}
        if call.wants:
            call.backward()
            results |= {f"the gradient of {n}": got for n in call.wants if (got := call.gradient(n)) is not None}
        for what, got in results.items():
            if what in first:
                stage = "experts" if what == "the output" else "backward"
                trial.check.bits(stage, f"{what}, on repeating the call,", got, first[what], explain=lambda _: ADVICE)
            else:
                first[what] = got.detach().clone()
                trial.check.output(got)
        trial.tick()
