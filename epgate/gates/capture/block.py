"""One call of a whole block on real tensors."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from epgate.gates.block.batch import BlockBatch, Branch
from epgate.gates.block.call import GATING, SHARED, BlockCall
from epgate.gates.capture.experts import NOT_FINITE, compare_experts, compare_tokens
from epgate.gates.capture.reference import RealReference, bounded, finite_tokens, token_chunks
from epgate.gates.capture.routing import RealRouting
from epgate.gates.core.check import NotMeasured, axes
from epgate.gates.core.chunks import Ints, moved
from epgate.gates.core.context import RankContext
from epgate.gates.core.driver import Instance
from epgate.gates.inputs import rows
from epgate.gates.quantised.stacks import quantises_activations
from epgate.oracles.bounds import growth
from epgate.oracles.experts import BY_EXPERT, OUT
from epgate.oracles.interval import Interval
from epgate.oracles.quantised import E4M3_STEP
from epgate.oracles.scatter import Addends, Term, Total, product

_STEPS = 8  # BF16 roundings from a token to its output, as they add up at random
_PRODUCT = 3  # BF16 roundings in a product with the logits' gradient: that gradient, each term, and the result


class _RealBranch:
    """The routed experts, or the shared one."""

    def __init__(self, batch: BlockBatch, branch: Branch, context: RankContext) -> None:
        count, geometry, self._device = len(batch.weights), branch.geometry, context.device
        self._parts = token_chunks(np.arange(count), max(geometry.hidden, 8 * geometry.experts), self._device)
        self.routing = branch.gating and RealRouting(branch.gating, batch.x, geometry.top_k, self._device)
        self.ids, self.certain = np.zeros((count, 1), np.int64), np.ones(count, bool)
        if self.routing:
            self.ids, self.certain = self.routing.choose(self._parts)
        self._branch, self._tick = branch, context.tick
        self.of_gating: dict[str, Total] = {}  # the gradients so far, by the field of `Gating`

    def reference(self, batch: BlockBatch) -> RealReference:
        """For the ids as they are now."""
        ones, routing = torch.ones(self.ids.shape, dtype=torch.float64), self.routing
        shares = Interval(ones, 0 * ones)
        for tokens in self._parts if routing else ():
            found = routing.shares(tokens, moved(self.ids[tokens], self._device))  # type: ignore[union-attr]
            shares.value[tokens], shares.slack[tokens] = found.value.cpu(), found.slack.cpu()
        experts = replace(self._branch.experts, x=batch.x, grad=batch.grad)
        return RealReference(experts, self._branch.geometry, self.ids, shares, self._device, self._tick)

    def through_router(self, routing: RealRouting, tokens: Ints, of_weights: Total) -> Total:
        """The router's part of the gradient of x. Its own parameters' gradients gain these tokens' part."""
        router, ids = routing.router(tokens), moved(self.ids[tokens], self._device)
        grad, scales, due = of_weights.rounded(), routing.scales(ids), router.weights(ids)
        exact, slack = router.gradient(ids, grad.value * scales, grad.slack * scales.abs())
        slack = (slack + (exact.abs() + slack) * growth(bf16=_PRODUCT)).nan_to_num(0.0)
        of_scale = grad.as_term * Term(due.exact, due.reach)
        spread = (torch.zeros_like(exact).scatter_(1, ids, part).T for part in (of_scale.value, of_scale.spread))
        logits, ones = Term(exact, slack).T, torch.ones_like(exact[:, :1])
        pairs = {"weight": (logits, routing.x(tokens)), "logit_bias": (logits, ones)}
        for field, (left, right) in (pairs | {"expert_scale": (Term(*spread), ones)}).items():
            total = product(left, right, running=int(np.bincount(self.ids.ravel()).max()))
            self.of_gating[field] = self.of_gating[field] + total if field in self.of_gating else total
        return Total.within(exact @ routing.weight, slack @ routing.weight.abs())


class CapturedBlockCall(BlockCall):
    """A token whose choice is in doubt is judged for the choice that its output shows, and gets no gradient."""

    def __init__(self, instance: Instance, batch: BlockBatch, wants: Collection[str] = ()) -> None:
        hidden, context = instance.geometry.hidden, instance.context
        self._of_routed = _RealBranch(batch, batch.routed, context)
        self._of_shared = batch.shared and _RealBranch(batch, batch.shared, context)
        self._finite = finite_tokens(batch.x, len(batch.weights), hidden, context.device)
        grad = rows.either(torch.from_numpy(self._of_routed.certain), batch.grad, rows.constant(0.0, hidden))
        super().__init__(instance, replace(batch, grad=grad), wants)

    def compare(self) -> None:
        if not len(self.tokens) or OUT not in self.results:
            return
        certain, count, notes = self._of_routed.certain & self._finite, len(self.tokens), self.context.notes
        judged = certain if self.wants else self._settle_doubts()
        if not judged.any():
            raise NotMeasured("no token is finite and has a choice of experts that is beyond doubt")
        if doubtful := int((self._finite & ~judged).sum()):
            notes.add(f"{doubtful:,} of {count:,} tokens are not judged, as more than one choice is valid for them")
            rest = self.out.detach()[moved(np.flatnonzero(self._finite & ~judged), self.device)]
            self.check.that(self.stage, bool(rest.isfinite().all()), "the output for a finite token is not finite")
        if not self._finite.all():
            notes.add(NOT_FINITE)
        branches = {branch: branch.reference(self.batch) for branch in (self._of_routed, self._of_shared) if branch}
        right = all(
            self._compare_tokens(branches, tokens)
            for tokens in token_chunks(np.flatnonzero(judged), self.geometry.hidden, self.device)
        )
        if right and len(self.results) > 1 and self._finite.all():
            self._compare_parameters(branches)

    def _settle_doubts(self) -> np.ndarray:
        """Take each doubtful token's choice from its output. Gives the tokens that can now be judged."""
        routed, routing, hidden = self._of_routed, self._of_routed.routing, self.geometry.hidden
        judged: np.ndarray = routed.certain & self._finite
        experts = routed.reference(self.batch)
        shared = self._of_shared and self._of_shared.reference(self.batch)
        noise = growth(bf16=_STEPS) + E4M3_STEP * quantises_activations(self.geometry)
        for tokens in token_chunks(np.flatnonzero(self._finite & ~judged), hidden, self.device) if routing else ():
            rest = {OUT: Addends(len(tokens), hidden, self.device)}
            if shared:
                shared.add_slots(tokens, rest, False)
            out = self.out.detach()[moved(tokens, self.device)].double()
            ids, readable = routing.read_from(out, rest[OUT].total().value, tokens, experts.expert, noise)  # type: ignore[union-attr]
            routed.ids[tokens], judged[tokens] = ids.cpu().numpy(), readable.cpu().numpy()
        return judged

    def _compare_tokens(self, branches: dict[_RealBranch, RealReference], tokens: Ints) -> bool:
        names, backward = [name for name in (OUT, "x") if name in self.results], len(self.results) > 1
        sums = {name: Addends(len(tokens), self.geometry.hidden, self.device) for name in names}
        for branch, reference in branches.items():
            of_weights = reference.add_slots(tokens, sums, backward and branch.routing is not None)
            if of_weights and branch.routing:
                through = branch.through_router(branch.routing, tokens, of_weights)
                if "x" in sums:
                    sums["x"].add(torch.arange(len(tokens), device=self.device), through)

        def where(at: tuple[int, ...]) -> str:
            return f"{axes('token', 'column')(at)}, whose experts are {self._of_routed.ids[at[0]].tolist()}"

        stages = {OUT: self.stage, "x": "backward"}
        return all(
            compare_tokens(self.check, stages[name], name, self.results[name], tokens, sums[name].total(), where)
            for name in names
        )

    def _compare_parameters(self, branches: dict[_RealBranch, RealReference]) -> None:
        results = self.results
        stacks = {name: results[name] for name in BY_EXPERT if name in results}
        compare_experts(self.check, branches[self._of_routed], stacks, enumerate(range(self.geometry.experts)))
        totals = {name: self._of_routed.of_gating[field] for name, field in GATING.items() if field != "bias"}
        due = {name: bounded(total) for name, total in totals.items()}
        if shared := self._of_shared:
            found = branches[shared].gradients(0, list(SHARED.values()))
            due |= {name: found[routed] for name, routed in SHARED.items()}
            due |= {"shared_gate": bounded(shared.of_gating["weight"])} if shared.routing else {}
        for name in (name for name in due if name in results):
            got = results[name].reshape(due[name].exact.shape)
            self.check.output(got)
            self.check.near("backward", f"the gradient of {name}", got, due[name], axes("row", "column"))
