"""One call of a transport in DeepEP's layout: one row for each token and rank, with the ids and weights beside it.

The scripted experts weigh and sum a token's slots on their rank, so the transport adds one term for each rank.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from epgate.gates.combine.diagnosis import NARROWS
from epgate.gates.core.check import NAN, Bounded, Expected
from epgate.gates.core.chunks import Ints, chunks, moved, rows_a_chunk
from epgate.gates.core.context import Abandoned
from epgate.gates.inputs import rows
from epgate.gates.transport.call import TransportCall
from epgate.oracles.combine import Slots
from epgate.oracles.token_rows import rank_sum, summed_on_ranks


def _routing_keys(ids: Ints, weights: Tensor) -> Ints:
    """[n]: a hash of each row's active slots, with their ids and weights."""
    own, slots = torch.from_numpy(ids), torch.arange(ids.shape[1])
    bits = weights.nan_to_num().contiguous().view(torch.int32).long()
    return rows.mixed(0, own * len(slots) + slots, bits).masked_fill(own < 0, 0).sum(dim=1).numpy()


class TokenRowsCall(TransportCall):
    """`row_experts` holds the local ids [N,K]. A row goes by its token's first slot on this rank."""

    row_weights: Tensor

    def expert_outputs(self, tokens: Ints, slots: Ints) -> Tensor:
        hidden, device, real = self.geometry.hidden, self.device, np.flatnonzero(tokens >= 0)
        out = torch.full((len(tokens), hidden), NAN, dtype=torch.bfloat16, device=device)
        most = int(self.due.sum(axis=1).max(initial=1))  # slots of one token on this rank
        for part in chunks(len(real), rows_a_chunk(most * hidden, device)):
            some = tokens[real[part], None]
            at = np.argsort(~self.due[some[:, 0]], axis=1, kind="stable")[:, :most]
            terms = self.script(self.batch.outputs, some.repeat(most), at.ravel()).view(len(some), most, hidden)
            weights, ids = moved(self.applied[some, at], device), moved(self.due[some, at] - 1, device)
            out[moved(real[part], device)] = rank_sum(Slots(terms, weights, ids, ids))
        return out

    def row_weight_gradients(self, tokens: Ints) -> Tensor:
        """[N,K], as the experts give them for rows that are these tokens."""
        real, grads = np.flatnonzero(tokens >= 0), torch.zeros(self.row_weights.shape)
        grads[real] = self._weight_gradients[tokens[real]].where(torch.from_numpy(self.due[tokens[real]]), 0.0)
        return grads.to(self.row_weights)

    def slots(self, at: Ints, device: torch.device, weights: Tensor | None = None) -> Slots:
        return summed_on_ranks(super().slots(at, device))

    def weight_gradient(self, at: Ints, device: torch.device) -> Expected:
        scripted = self._weight_gradients[self.tokens[at]].where(torch.from_numpy(self.kept[at] >= 0), 0.0)
        return Bounded(moved(scripted.double(), device))

    def sent_ids(self, at: Ints) -> Ints:
        ranks = np.append(self.instance.homes, -1)[self.kept[at]]
        first = (ranks[:, :, None] == ranks[:, None, :]).argmax(axis=2) == np.arange(ranks.shape[1])
        return np.where(first, self.kept[at], -1)

    def row_factors(self, tokens: Ints, slots: Ints) -> Tensor:
        return torch.ones(len(tokens))

    @cached_property
    def _weight_gradients(self) -> Tensor:
        """[G,K], with as many bits as the weights have. Tokens that are routed alike, as repeated ones are, agree."""
        keys = torch.from_numpy(_routing_keys(self.batch.routes.ids, self.applied))
        bits = rows.mixed(self.context.seed, keys[:, None], torch.arange(self.geometry.top_k))
        values = (bits % 2**24 | 1).float() / 2**23 - 1
        return values if self.context.declared.limits.fp32_routing_weights else values.bfloat16().float()

    def _unpack(self, result: object) -> None:
        parts = result if isinstance(result, tuple | list) else ()
        if not (len(parts) == 4 and isinstance(parts[1], Tensor) and isinstance(parts[2], Tensor)):
            self.check.fail(
                "dispatch", "dispatch must return (rows, row_ids, row_weights, handle), the middle two tensors"
            )
            raise Abandoned
        self.rows, self.row_experts, self.row_weights, self.handle = parts
        shape, narrow = (self.row_experts.shape[:1].numel(), self.geometry.top_k), torch.bfloat16
        self._accept("row_ids", shape)
        if self.row_weights.dtype == narrow and self.context.declared.limits.fp32_routing_weights:
            self.check.fail("dispatch", f"row_weights is {narrow}, required {torch.float32}. {NARROWS}")
            raise Abandoned
        dtype = narrow if self.row_weights.dtype == narrow else torch.float32
        if not self.check.tensor("dispatch", "row_weights", self.row_weights, shape, dtype):
            raise Abandoned
        self.keep("dispatch", "row_weights", self.row_weights)
        local, count = self.row_experts.cpu().numpy().astype(np.int64), len(self.instance.local)
        stray = (local < -1) | (local >= count)
        if stray.any():
            problem = (
                f"row_ids holds {local[stray][0]}, required -1 or one of this rank's experts, from 0 to {count - 1}"
            )
            self.check.fail("dispatch", problem)
        self.row_ids: Ints = np.append(self.instance.local, -1)[np.where(stray, -1, local)]  # global

    def _labels(self) -> Ints:
        first: Ints = self.row_ids[np.arange(len(self.row_ids)), (self.row_ids >= 0).argmax(axis=1)]
        return first

    def _due_rows(self) -> tuple[Ints, ...]:
        tokens = np.flatnonzero(self.due.any(axis=1))
        return tokens, self.due[tokens].argmax(axis=1)

    def _tie_breaks(self, real: Ints, tokens: Ints) -> tuple[list[Ints], list[Ints]]:
        found = _routing_keys(self.row_ids[real], self.row_weights.detach().cpu().float()[real])
        return [found], [_routing_keys(np.where(self.due, self.batch.routes.ids, -1)[tokens], self.applied[tokens])]

    def _named_routes(self, real: Ints, found: Ints) -> tuple[Ints, Ints]:
        (at, slots), k = np.nonzero(self.row_ids[real] >= 0), self.geometry.top_k
        return np.stack(
            [found[0, at], self.row_ids[real[at], slots] * k + slots]
        ), self.batch.routes.ids * k + np.arange(k)

    def _compare_labels(self, real: Ints, found: Ints, tokens: Ints) -> None:
        routes, due = self.batch.routes, torch.from_numpy(self.due[tokens])

        def where(at: tuple[int, ...]) -> str:
            return f"row {real[at[0]]}, slot {at[1]}, which is {routes.name(tokens[at[0]])}"

        got, want = torch.from_numpy(self.row_ids[real]), torch.from_numpy(routes.ids[tokens]).where(due, -1)
        what = "the expert that row_ids names"
        self.check.bits("dispatch", what, got, want, where, explain=lambda _: self._explain_drops(real, found)[2:])
        got, want = (
            one.where(due, 0.0) for one in (self.row_weights.detach().cpu().float()[real], self.applied[tokens])
        )

        def narrowed(wrong: Tensor) -> str:
            return NARROWS * torch.equal(got[wrong], want[wrong].bfloat16().float())

        self.check.bits("dispatch", "row_weights", got, want, where, any_nan=True, explain=narrowed)
