"""What one rank owes for a problem, and the comparison with what it gave."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from epgate.gates.core.check import Checker, Where
from epgate.gates.diagnosis import explain_values
from epgate.gates.experts.problem import Problem
from epgate.oracles.experts import EXPERT_WEIGHTS, OUT, SwiGLU


class Owed:
    """Results by token are for this rank's `tokens`, and weight gradients for its `experts`; None means all."""

    def __init__(self, problem: Problem, tokens: slice, experts: Tensor | None) -> None:
        self.problem, self._tokens, self._experts = problem, tokens, experts
        self._exact: dict[str, Tensor] = {}

    @cached_property
    def _by_token(self) -> SwiGLU:
        return self.problem.oracle(self._tokens)

    @cached_property
    def _by_expert(self) -> SwiGLU:
        return self._by_token if self._experts is None else self.problem.oracle(experts=self._experts)

    def _oracle(self, name: str) -> SwiGLU:
        return self._by_expert if name in EXPERT_WEIGHTS else self._by_token

    def exact(self, name: str) -> Tensor:
        if name not in self._exact:
            self._exact[name] = self._oracle(name).exact(name)
        return self._exact[name]

    def judge(self, check: Checker, name: str, what: str, got: Tensor, sound: Tensor, rigid: bool = False) -> None:
        """`sound` marks the tokens or experts to compare. `rigid` allows no slack."""
        among = slice(None) if sound.all() else sound
        got, exact = got.detach().cpu()[among], self.exact(name)[among]

        def slack() -> Tensor | float:
            return 0.0 if rigid else self.problem.slack(self._oracle(name), name)[among]

        def where(at: tuple[int, ...]) -> str:
            return self._place(name, int(sound.nonzero()[at[0]]), at[1:])

        check.output(got)
        compare(check, "experts" if name == OUT else "backward", what, got, exact, slack, where)

    def _place(self, name: str, first: int, at: tuple[int, ...]) -> str:
        problem = self.problem
        if name not in EXPERT_WEIGHTS:
            ids = problem.ids[self._tokens][first].tolist()
            return f"token {first}, {'slot' if name == 'weights' else 'column'} {at[0]}, experts {ids}"
        expert = first if self._experts is None else int(self._experts[first])
        if name == "w_down":
            part, (column, channel) = "", at
        else:
            (half, channel), column = divmod(at[0], problem.down.shape[2]), at[1]
            part = ("gate ", "up ")[half]
        if problem.channels is not None:
            channel = int(problem.channels[expert, channel])
        return f"expert {expert} ({int((problem.ids == expert).sum())} rows), {part}channel {channel}, column {column}"


def compare(
    check: Checker, stage: str, what: str, got: Tensor, exact: Tensor, slack: Callable[[], Tensor | float], where: Where
) -> None:
    """The rounded exact answer lies within any slack, so that is worked out only for a subject that needs it."""
    if torch.equal(got, exact.to(got.dtype)):
        check.count("exact", exact.numel())
    else:
        check.near(stage, what, got, exact, slack(), where, explain=lambda wrong: explain_tensor(got, exact, wrong))


def explain_tensor(got: Tensor, exact: Tensor, wrong: Tensor) -> str:
    """`explain_values`, and for a stack of matrices the shape that only a weight gradient can have."""
    if got.dim() == 3:
        expert = int(wrong.flatten(1).any(dim=1).to(torch.uint8).argmax())
        mine, due = got[expert].double(), exact[expert]
        if (mine - due.T.reshape(due.shape)).norm() < (mine - due).norm() / 8:
            return "Transposed: this expert's gradient was written through a view with its last two axes exchanged"
        return explain_values(mine, due, wrong[expert])
    return explain_values(got, exact, wrong)
