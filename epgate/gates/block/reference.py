"""What a sound block may give: the router's oracle and the experts' oracle, joined by the chain rule."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from epgate.gates.block.batch import BlockBatch, Branch
from epgate.gates.block.gating import IN_BF16, Gating
from epgate.gates.core.check import Bounded
from epgate.gates.core.chunks import Ints, chunks, moved, rows_a_chunk
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.reference import Reference
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import dealt
from epgate.gates.quantised.stacks import freedom_of
from epgate.oracles.bounds import BF16, growth
from epgate.oracles.experts import OUT
from epgate.oracles.router import Router
from epgate.subjects.declaration import Declaration
from epgate.subjects.protocols import Geometry

_PRODUCT = 3  # BF16 roundings in a product with the logits' gradient: that gradient, each term, and the result


@dataclass(frozen=True)
class Terms:
    """The m addends of a sum, [n,m,H], each with its own slack."""

    exact: Tensor
    slack: Tensor


class _RoundedWeights(Reference):
    """The experts' results where each routing weight has met so many more roundings in the router."""

    def __init__(
        self, batch: ExpertBatch, geometry: Geometry, device: torch.device, roundings: int, declared: Declaration
    ) -> None:
        super().__init__([batch], geometry, device, freedom_of(geometry, declared, exact_weights=False))
        self._error = growth(bf16=roundings)

    def magnitudes(self, name: str, among: Ints) -> Tensor:
        return self._oracles[0].size(name, torch.from_numpy(among))

    def _slack(self, name: str, among: Tensor) -> Tensor:
        slack = super()._slack(name, among)
        return slack if name == "weights" else slack + self._error * (self._oracles[0].size(name, among) + slack)


class BlockReference:
    def __init__(self, batch: BlockBatch, device: torch.device, declared: Declaration) -> None:
        self.routed = BranchReference(batch, batch.routed, device, declared)
        self.shared = batch.shared and BranchReference(batch, batch.shared, device, declared)

    def by_token(self, name: str, tokens: Ints) -> Bounded:
        """The output, or the gradient of x. Each addend that is not zero may cost the running sum a rounding."""
        parts = [terms for one in (self.routed, self.shared) if one for terms in one.terms(name, tokens)]
        exact, slack = (torch.cat([getattr(part, field) for part in parts], dim=1) for field in ("exact", "slack"))
        largest = exact.abs() + slack
        additions = ((largest > 0).sum(dim=1) - 1).clamp(min=0).double()
        return Bounded(exact.sum(dim=1), slack.sum(dim=1) + largest.sum(dim=1) * ((1 + BF16) ** additions - 1))


class BranchReference:
    """The experts' oracle is given each slot as a token of its own, so that the slots' terms stay apart."""

    def __init__(self, batch: BlockBatch, branch: Branch, device: torch.device, declared: Declaration) -> None:
        self._batch, self._branch, self._device, self._slots = batch, branch, device, branch.geometry.top_k
        count, geometry = len(batch.weights), branch.geometry
        step = rows_a_chunk(max(self._slots * geometry.hidden, geometry.experts), device)
        self._parts = [np.arange(count)[part] for part in chunks(count, step)]
        self.ids = torch.zeros(count, self._slots, dtype=torch.int64)
        weights, error = torch.ones(count, self._slots, dtype=torch.float64), 0.0
        for tokens in self._parts if branch.gating else ():
            router = self._router(tokens)
            ids = router.choice(self._slots)
            due = router.weights(ids)
            self.ids[tokens], weights[tokens] = ids.cpu(), (due.exact * self._expert_scale(ids)).cpu()
            error = max(error, float((due.reach / due.exact).max()))
        # The experts' oracle counts one rounding of a weight by itself.
        self._roundings = max(math.ceil(math.log1p(error) / math.log1p(BF16)) - 1, 0)
        self._roundings += branch.gating is not None and branch.gating.expert_scale is not None
        owners = np.repeat(np.arange(count), self._slots)
        by_slot = replace(
            branch.experts,
            routes=dealt(self.ids.view(-1, 1).numpy(), 1),
            weights=weights.view(-1, 1),
            x=rows.renumbered(batch.x, owners),
            grad=rows.renumbered(batch.grad, owners),
        )
        self.experts = _RoundedWeights(by_slot, replace(geometry, top_k=1), device, self._roundings, declared)

    def terms(self, name: str, tokens: Ints) -> list[Terms]:
        found = [self._by_slot(name, tokens)]
        if name == "x" and self._branch.gating:
            exact, slack, _ = self._logits_gradient(tokens)
            weight = self._weight
            slack = slack + (exact.abs() + slack) * growth(bf16=_PRODUCT, fp32=2 * len(weight))
            found.append(Terms((exact @ weight)[:, None], (slack @ weight.abs())[:, None]))
        return found

    @cached_property
    def gating_gradients(self) -> dict[str, Bounded]:
        """By the field of `Gating`. Each is a sum over tokens, which may be kept in BF16."""
        totals: dict[str, Tensor] = {}

        def add(name: str, exact: Tensor, slack: Tensor, factor: Tensor) -> None:
            largest = exact.abs() + slack
            pairs = (
                (exact, factor),
                (slack, factor.abs()),
                (largest, factor.abs()),
                (largest.sign(), factor.abs().sign()),
            )
            totals[name] = torch.stack([left.T @ right for left, right in pairs]) + totals.get(name, 0.0)

        for tokens in self._parts:
            exact, slack, of_scale = self._logits_gradient(tokens)
            ones = exact.new_ones(len(tokens), 1)
            add("weight", exact, slack, self._x(tokens))
            add("logit_bias", exact, slack, ones)
            add("expert_scale", of_scale.exact, of_scale.slack, ones)
        return {
            name: Bounded(exact, slack + largest * ((1 + BF16) ** (_PRODUCT + addends.clamp(max=2**14)) - 1))
            for name, (exact, slack, largest, addends) in totals.items()
        }

    def _by_slot(self, name: str, tokens: Ints) -> Terms:
        slots = (tokens[:, None] * self._slots + np.arange(self._slots)).ravel()
        due = self.experts.expect(name, slots)
        if self._branch.exact and name == OUT:  # only the weight is narrowed, and then multiplied in
            slack: Tensor | float = due.exact.abs() * growth(bf16=self._roundings + 2, fp32=1)
        elif self._branch.exact and name == "weights":  # the products with exact outputs, and their sum
            geometry = self._branch.geometry
            # By channels, the first sum's terms and result are rounded too.
            error = growth(bf16=4, fp32=2 * (geometry.hidden + geometry.intermediate))
            slack = self.experts.magnitudes(name, slots) * error
        else:
            slack = due.slack() if callable(due.slack) else due.slack
        shape = len(tokens), self._slots, -1
        return Terms(due.exact.reshape(shape), (torch.zeros_like(due.exact) + slack).reshape(shape))

    def _logits_gradient(self, tokens: Ints) -> tuple[Tensor, Tensor, Terms]:
        """[n,E] with its slack, and each token's part [n,E] of the gradient of the experts' own scales."""
        router, ids = self._router(tokens), moved(self.ids[tokens], self._device)
        of_weights, scale, due = self._by_slot("weights", tokens), self._expert_scale(ids), router.weights(ids)
        grad = of_weights.exact[:, :, 0]
        doubt = of_weights.slack[:, :, 0] * (1 + BF16) + grad.abs() * BF16
        parts = grad * due.exact, doubt * due.high + grad.abs() * due.reach
        of_scale = Terms(*(torch.zeros_like(router.logits).scatter_(1, ids, part) for part in parts))
        return *router.gradient(ids, grad * scale, doubt * scale), of_scale

    @property
    def _gating(self) -> Gating:
        if self._branch.gating is None:
            raise ValueError("an ungated shared expert has no logits")
        return self._branch.gating

    @cached_property
    def _weight(self) -> Tensor:
        return self._gating.weight.to(self._device).double()

    def _x(self, tokens: Ints) -> Tensor:
        """A token that is not finite is not judged, and any routing will do for it."""
        return rows.rows_at(self._batch.x, tokens, self._device).double().nan_to_num(0.0, 0.0, 0.0)

    def _router(self, tokens: Ints) -> Router:
        gating, logits = self._gating, self._x(tokens) @ self._weight.T
        if gating.logit_bias is not None:
            logits += gating.logit_bias.to(self._device)
        return Router(gating.recipe, logits, gating.bias, IN_BF16)

    def _expert_scale(self, ids: Tensor) -> Tensor | float:
        scale = self._gating.expert_scale
        return 1.0 if scale is None else scale.to(self._device).double()[ids]
