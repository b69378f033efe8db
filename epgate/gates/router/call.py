"""One call of a router, forward and backward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.check import Bounded, axes
from epgate.gates.core.chunks import CPU, Ints, chunks, rows_a_chunk
from epgate.gates.core.context import Abandoned, SubjectError
from epgate.gates.inputs.rows import fill, rows_at
from epgate.gates.router.batch import RouterBatch
from epgate.gates.router.diagnosis import explain_choice, explain_weights
from epgate.oracles.router import Router

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_BF16_STEPS = 3  # given BF16 logits, a router may round its exponential, its sum and its division
_TEMPORARIES = 8  # the oracle holds about this many FP64 tensors of a chunk's size


class RouterCall(Call[RouterBatch]):
    """Its output is the weights. They and their gradient are judged for the ids that the subject chose."""

    stage = "route"

    def stages(self) -> list[Callable[[], object]]:
        return [self._route]

    @property
    def answer(self) -> Tensor:
        return torch.cat([self.out.detach(), self.results["expert_ids"].float()], dim=1)

    def output_gradient(self) -> Tensor:
        return rows_at(self.batch.grad, self.tokens, self.device).float()

    def result_sizes(self, stage: str) -> list[int]:
        slots = len(self.tokens) * self.geometry.top_k
        return [slots, 2 * slots, len(self.tokens) * self.geometry.experts]

    def compare(self) -> None:
        if "out" not in self.results:
            return
        width = max(self.geometry.experts, self.geometry.router.groups**2)
        for part in chunks(len(self.tokens), rows_a_chunk(_TEMPORARIES * width, self.device)):
            if not self._compare(self.tokens[part]):
                return
            self.context.tick()

    def _route(self) -> None:
        batch, shape = self.batch, (len(self.tokens), self.geometry.experts)
        logits = self.give("logits", lambda: fill(self.guarded("logits", shape, torch.float32), batch.x, self.tokens))
        arguments = {"logits": logits}
        if (bias := batch.bias) is not None:
            arguments["bias"] = self.give("bias", lambda: bias.to(self.device, copy=True))
        self._set_results(self.invoke(self.stage, self._call_subject, **arguments))

    def _call_subject(self, logits: Tensor, bias: Tensor | None = None) -> Any:
        result = self.subject.route(logits, bias)
        # Logits of another shape are another number of tokens, and a result for those fits no later step.
        misshapen = logits.shape != (len(self.tokens), self.geometry.experts)
        if self.any_form and misshapen and _is_pair(result) and result[0].numel() != self.ids.size:
            raise SubjectError(self.stage, ValueError(f"it gave ids {list(result[0].shape)}"))
        return result

    def _set_results(self, result: Any) -> None:
        wanted = f"route returned {type(result).__name__}, required two tensors: (expert_ids, weights)"
        if not self.check.that(self.stage, _is_pair(result), wanted, "shape"):
            raise Abandoned
        (ids, weights), shape = result, self.ids.shape
        if self.any_form and ids.numel() == weights.numel() == self.ids.size:
            ids, weights = ids.reshape(shape), weights.reshape(shape).float()
        integer = ids.dtype if ids.dtype in _INTEGERS else torch.int64
        if not (
            self.check.tensor(self.stage, "the first result, expert_ids,", ids, shape, integer)
            and self.check.tensor(self.stage, "the second result, weights,", weights, shape, torch.float32)
        ):
            raise Abandoned
        self.results["expert_ids"] = self.keep(self.stage, "expert_ids", ids)
        self.results["out"] = self.keep(self.stage, "the weights", weights)

    def _oracle(self, tokens: Ints, device: torch.device) -> Router:
        batch = self.batch
        narrow = self.given["logits"].dtype == torch.bfloat16
        precision = replace(batch.precision, bf16=_BF16_STEPS) if narrow else batch.precision
        return Router(self.geometry.router, rows_at(batch.x, tokens, device), batch.bias, precision)

    def _compare(self, tokens: Ints) -> bool:
        ids = self.results["expert_ids"][tokens[0] : tokens[-1] + 1].long()
        if not self._distinct_and_in_range(tokens, ids):
            return False
        # A row that is not finite has no right choice and no right weights.
        finite = rows_at(self.batch.x, tokens, self.device).isfinite().all(dim=1)
        tokens, ids = tokens[finite.cpu().numpy()], ids[finite]
        if not len(tokens):
            return True
        oracle, at = self._oracle(tokens, self.device), torch.from_numpy(tokens).to(self.device)
        if self.device != CPU:
            self.check.confirm(
                oracle.weights(ids).exact[-1:], self._oracle(tokens[-1:], CPU).weights(ids[-1:].cpu()).exact
            )
        self.check.output(ids)
        return (
            self._valid_choice(tokens, ids, oracle)
            and self._right_weights(tokens, ids, oracle, self.out.detach()[at])
            and ("logits" not in self.results or self._right_gradient(tokens, ids, oracle, self.results["logits"][at]))
        )

    def _distinct_and_in_range(self, tokens: Ints, ids: Tensor) -> bool:
        outside = ((ids < 0) | (ids >= self.geometry.experts)).any(dim=1)
        repeated = (ids.sort(dim=1).values.diff(dim=1) == 0).any(dim=1)
        self.check.count("property", ids.numel())
        for wrong, required in ((outside, f"from 0 to {self.geometry.experts - 1}"), (repeated, "distinct")):
            if wrong.any():
                first = int(wrong.nonzero()[0])
                found = f"token {tokens[first]} got the experts {ids[first].tolist()}, which must be {required}"
                self.check.fail(self.stage, f"{found}; {int(wrong.sum())} of {len(ids)} tokens are wrong")
                return False
        return True

    def _valid_choice(self, tokens: Ints, ids: Tensor, oracle: Router) -> bool:
        wrong = ~oracle.allows(ids)
        self.check.count("top-k", ids.numel())
        if not wrong.any():
            return True
        first = int(wrong.nonzero()[0])
        cause = explain_choice(self.geometry.router, oracle, self.batch.bias, ids, first)
        self.check.fail(self.stage, f"token {tokens[first]} {cause}; {int(wrong.sum())} of {len(ids)} tokens are wrong")
        return False

    def _right_weights(self, tokens: Ints, ids: Tensor, oracle: Router, got: Tensor) -> bool:
        self.check.output(got)
        due = oracle.weights(ids)
        got = got.masked_fill(oracle.may_divide_by_zero(ids)[:, None] & got.isnan(), 0.0)
        return self.check.near(
            self.stage,
            "the weight",
            got,
            Bounded((due.low + due.high) / 2, (due.high - due.low) / 2),
            lambda at: f"token {tokens[at[0]]}, slot {at[1]}, expert {int(ids[at])}",
            explain=lambda wrong: explain_weights(self.geometry.router, got, due.exact, wrong),
        )

    def _right_gradient(self, tokens: Ints, ids: Tensor, oracle: Router, got: Tensor) -> bool:
        self.check.output(got)
        due = Bounded(*oracle.gradient(ids, rows_at(self.batch.grad, tokens, self.device).double()))

        def where(at: tuple[int, ...]) -> str:
            place = axes("token", "expert")((int(tokens[at[0]]), at[1]))
            return f"{place}, of the chosen {np.sort(ids[at[0]].tolist()).tolist()}"

        return self.check.near("backward", "the gradient of the logits", got, due, where)


def _is_pair(result: Any) -> bool:
    return isinstance(result, tuple | list) and len(result) == 2 and all(isinstance(one, Tensor) for one in result)
