"""Is every token's output the weighted sum of its own experts' SwiGLU?"""

from collections.abc import Collection, Iterator

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.experts.bench import Bench, Call
from epgate.gates.experts.problem import ordinary_problem
from epgate.gates.experts.sizes import own_case
from epgate.gates.experts.whole import whole_problem

MORE_TOKENS = 96  # in the world, so that an expert has more than a few rows


def cases(setting: CaseBuilder, draws: int = 2) -> Iterator[Case]:
    few = setting.routing in ("all-empty", "starved-rank", "idle-rank") and setting.world == 1
    for draw in setting.draws(1 if few else draws + (setting.routing == "dropped-slots")):
        tokens = setting.geometry.max_tokens
        if draw.number == 1 and not setting.file_draws:
            tokens = max(tokens, MORE_TOKENS // setting.world)
        yield own_case(setting, f"draw {draw.number}", draw, {"max_tokens": tokens})
    if setting.routing == "balanced" or setting.file_draws:
        yield own_case(setting, "normal values", setting.draws(1)[0], ordinary=True)


def run(trial: RankContext, wants: Collection[str] = ()) -> None:
    bench = Bench(trial)
    build = ordinary_problem if trial.params.get("ordinary") else whole_problem
    Call(bench, build(trial.geometry, bench.routes(), trial.seed + trial.case.draw.number), wants).solve()
