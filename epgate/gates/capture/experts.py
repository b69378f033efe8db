"""One call of experts or of a layer on real tensors."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from epgate.gates.capture.reference import RealReference, bounded, finite_tokens, token_chunks
from epgate.gates.core.check import Checker, NotMeasured, axes
from epgate.gates.core.chunks import Ints, moved
from epgate.gates.experts.call import ExpertCall
from epgate.oracles.experts import BY_EXPERT, OUT
from epgate.oracles.interval import Interval
from epgate.oracles.scatter import Addends, Total

_WHAT = {OUT: "the output", "x": "the gradient of x", "weights": "the gradient of the routing weights"}
NOT_FINITE = "tokens that hold NaN or infinity are not judged, nor the weight gradients that they reach"


class CapturedExpertCall(ExpertCall):
    def compare(self) -> None:
        if OUT not in self.results:
            return
        batch, hidden, ids = self.batch, self.geometry.hidden, self.batch.routes.ids
        finite = finite_tokens(batch.x, len(ids), hidden, self.device)
        if len(ids) and not finite.any():
            raise NotMeasured("every token holds NaN or infinity")
        if not finite.all():
            self.context.notes.add(NOT_FINITE)
        shares = Interval(batch.weights.double(), torch.zeros(ids.shape, dtype=torch.float64))
        reference = RealReference(batch, self.geometry, ids, shares, self.device, self.context.tick)
        for tokens in token_chunks(self.tokens[finite[self.span]], hidden, self.device):
            sums = {name: Addends(len(tokens), hidden, self.device) for name in (OUT, "x") if name in self.results}
            of_weights = reference.add_slots(tokens, sums, "weights" in self.results)
            totals = {name: one.total() for name, one in sums.items()} | ({"weights": of_weights} if of_weights else {})
            for name, total in totals.items():
                where = self.at_slot if name == "weights" else self.at_token
                stage, at = self.stage if name == OUT else "backward", tokens - self.span.start
                if not compare_tokens(self.check, stage, name, self.results[name], at, total, where):
                    return
        stacks = {name: self.results[name] for name in BY_EXPERT if name in self.results}
        sound = [(at, expert) for at, expert in enumerate(self.instance.local.tolist()) if expert not in ids[~finite]]
        compare_experts(self.check, reference, stacks, sound)


def compare_tokens(
    check: Checker, stage: str, name: str, got: Tensor, at: Ints, total: Total, where: Callable[[tuple[int, ...]], str]
) -> bool:
    """The rows `at` of a result."""
    check.output(rows := got.detach()[moved(at, got.device)])
    return check.near(stage, _WHAT[name], rows, bounded(total), lambda index: where((int(at[index[0]]), *index[1:])))


def compare_experts(
    check: Checker, reference: RealReference, stacks: Mapping[str, Tensor], experts: Iterable[tuple[int, int]]
) -> None:
    """The gradients of stacked weights and biases. Each expert comes with its place in the stacks."""
    for at, expert in experts if stacks else ():
        for name, due in reference.gradients(expert, stacks).items():
            check.output(got := stacks[name][at])
            what = f"the gradient of expert {expert}'s {name}"
            if not check.near("backward", what, got, due, axes(*("row", "column")[: np.ndim(due.exact)])):
                return
