"""Does a small MoE, trained with the subject on every rank, follow the unsharded oracle at every step?

Two trainings that round differently drift apart, by an amount that nothing bounds. So the oracle takes each step
from the weights that the subject's training has reached, with the same samples, and every element of the output,
the loss and `main_grad` must lie within one step's bound. A second, free-running oracle only reports its drift.

Each rank holds its own experts and their optimizer state. Rank 0 also holds the router, and an unsharded copy of the
weights, which it steps with the gradients that it has judged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.gates.core.call import require_history
from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.check import Bounded, Where, axes
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.core.diagnosis import explain_values
from epgate.gates.core.driver import Instance
from epgate.gates.core.drops import queues_of
from epgate.gates.experts import toy_model as toy
from epgate.gates.experts.call import set_main_grad
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.sizes import square
from epgate.oracles.experts import BIASES, DIFFERENTIABLE, EXPERT_WEIGHTS, OUT, ExpertPass
from epgate.subjects.protocols import round_up

SAMPLES = 32  # a step
WIDTH = 32  # H = I, so that no shape check sees a transposed gradient
ACCUMULATE_EVERY = 5  # such steps, the first among them, take their samples as two microbatches


def cases(builder: CaseBuilder) -> Iterator[Case]:
    experts = max(2, 8 // builder.world) * builder.world
    yield builder.case(f"{toy.STEPS} steps", None, square(builder, WIDTH, experts, toy.TOP_K, SAMPLES))


class _Star:
    """Rank 0 speaks to all, and all to rank 0, in lists of tensors."""

    def __init__(self, context: RankContext) -> None:
        self.context = context
        self.device = context.device if context.world > 1 and dist.get_backend(context.group) == "nccl" else "cpu"

    def _packed(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.detach().flatten().to(self.device, torch.float32) for part in parts])

    def _unpacked(self, flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        pieces = flat.cpu().split([part.numel() for part in like], dim=-1)
        return [piece.unflatten(-1, part.shape).to(part.dtype) for piece, part in zip(pieces, like, strict=True)]

    def broadcast(self, *parts: Tensor) -> list[Tensor]:
        """Rank 0's parts. Those of the other ranks give only shapes and dtypes."""
        flat = self._packed(parts)
        if self.context.world > 1:
            dist.broadcast(flat, group=self.context.group, group_src=0)
        return self._unpacked(flat, parts)

    def gather(self, *parts: Tensor) -> list[Tensor]:
        """On rank 0, each part stacked by rank. Elsewhere, nothing."""
        flat, first = self._packed(parts), self.context.rank == 0
        by_rank = (
            [flat] if self.context.world == 1 else [torch.empty_like(flat) for _ in range(self.context.world * first)]
        )
        if self.context.world > 1:
            dist.gather(flat, by_rank if first else None, group=self.context.group, group_dst=0)
        return self._unpacked(torch.stack(by_rank), parts) if first else []


@dataclass
class _Pass:
    """One microbatch on one rank."""

    tokens: Tensor
    counted: Tensor  # [n,K], the slots that this rank answers for
    x: Tensor
    weights: Tensor
    out: Tensor


class _Shard:
    """One rank's experts: FP32 master weights, the BF16 copies that the subject reads, and `main_grad`."""

    def __init__(self, context: RankContext, start: toy.Model) -> None:
        self.context, geometry = context, context.geometry
        self.local = geometry.experts // context.world
        if context.declared.kind == "layer":
            self.instance = Instance(context)
            self.experts = torch.from_numpy(self.instance.local)
            self.homes = torch.from_numpy(self.instance.homes)
        else:
            # An `experts` subject sees only this rank's experts, and the tokens that a transport would bring it.
            self.instance = Instance(context, replace(geometry, experts=self.local))
            self.homes = torch.arange(geometry.experts) // self.local
            self.experts = (self.homes == context.rank).nonzero().flatten()
        self.masters = [weights[self.experts].to(context.device) for weights in start.stacks]
        self.leaves = [master.bfloat16().requires_grad_() for master in self.masters]
        self.main_grads = [torch.zeros_like(master) for master in self.masters]
        for leaf, main_grad in zip(self.leaves[:2], self.main_grads, strict=False):
            set_main_grad(leaf, main_grad)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, tokens: Tensor) -> _Pass:
        context = self.context
        if self.instance.on_ranks:
            tokens = tokens[context.rank :: context.world]
            ids, counted = ids[tokens], torch.ones_like(ids[tokens], dtype=torch.bool)
        else:
            tokens = tokens[(self.homes[ids[tokens]] == context.rank).any(dim=1)]
            ids, counted = ids[tokens] % self.local, self.homes[ids[tokens]] == context.rank
            # Without inactive slots, a foreign one goes to another local expert with weight zero.
            spare = -1 if context.declared.limits.inactive_slots else (ids.flip(1) + 1) % self.local
            ids = torch.where(counted, ids, spare)
        x, weights = (part.to(context.device).requires_grad_() for part in (x[tokens], weights[tokens] * counted))
        forward = partial(self.instance.subject.forward, **dict(zip(BIASES, self.leaves[2:], strict=False)))
        out = context.call("experts", forward, x, ids.to(context.device), weights, *self.leaves[:2])
        if not context.check.tensor("experts", "the output", out, x.shape, torch.bfloat16):
            raise Abandoned
        return _Pass(tokens, counted, x, weights, out)

    def kept(self, ids: Tensor, weights: Tensor) -> Tensor:
        """One microbatch's ids, less the routes past a declared capacity."""
        owners = torch.arange(len(ids)) % self.context.world
        order, counts = owners.argsort(stable=True), owners.bincount(minlength=self.context.world)
        queues = queues_of(self.instance, Routes(ids[order].numpy(), counts.numpy()), weights[order])
        return ids.masked_fill(~torch.from_numpy(queues.kept())[order.argsort()], -1) if queues else ids

    def backward(self, one: _Pass, grad: Tensor, d_x: Tensor, d_weights: Tensor) -> None:
        """Accumulates into `main_grad`, and fills in this rank's part of the other two gradients."""
        require_history(self.context.check, one.out)
        self.context.call("backward", torch.autograd.backward, one.out, grad[one.tokens].to(self.context.device))
        for leaf, main_grad in zip(self.leaves, self.main_grads, strict=True):
            if leaf.grad is not None:
                main_grad += leaf.grad
                leaf.grad = None
        if one.x.grad is not None:
            d_x[one.tokens] = one.x.grad.cpu().float()
        if one.weights.grad is not None:
            d_weights[one.tokens] = one.weights.grad.cpu() * one.counted

    def step(self, rate: float) -> None:
        for master, leaf, main_grad in zip(self.masters, self.leaves, self.main_grads, strict=True):
            master -= rate * main_grad
            leaf.data.copy_(master)
            main_grad.zero_()


def run(context: RankContext) -> None:
    samples, first = context.geometry.max_tokens, context.rank == 0
    if not context.declared.limits.unequal_tokens:  # so that each half is dealt out evenly
        samples = round_up(samples, 2 * context.world)
    task, star = toy.Task(context.geometry, samples, context.seed), _Star(context)
    model, free = task.model(), task.model()
    shard = _Shard(context, model)
    order = shard.homes.argsort(stable=True).argsort()
    (x, target), losses, drift = task.samples(0), [], 0.0
    ids, scores = toy.route(model.router, x)
    for step in range(toy.STEPS):
        context.check.step, rate = step, toy.rate(step, context.geometry)
        if first:
            x, target = task.samples(step)
            ids, scores = toy.route(model.router, x)
        x, ids, scores, failed = star.broadcast(x, ids, scores, torch.tensor([len(context.check.findings)]))
        if failed:
            raise Abandoned
        microbatches = torch.arange(samples).chunk(1 if step % ACCUMULATE_EVERY else 2)
        passes = [shard.forward(x, ids, scores, tokens) for tokens in microbatches]
        out, d_x, d_scores = torch.zeros(x.shape), torch.zeros(x.shape), torch.zeros(scores.shape)
        for one in passes:
            out[one.tokens] = one.out.detach().float().cpu()
        by_rank = star.gather(out)
        out = by_rank[0].sum(dim=0) if first else out
        (grad,) = star.broadcast(toy.loss_gradient(out, target).bfloat16())
        for one in passes:
            shard.backward(one, grad, d_x, d_scores)
        by_rank = star.gather(d_x, d_scores, *shard.main_grads)
        shard.step(rate)
        if first:
            d_x, d_scores = (parts.sum(dim=0) for parts in by_rank[:2])
            d_stacks = [shards.flatten(0, 1)[order] for shards in by_rank[2:]]
            kept = torch.cat([shard.kept(ids[tokens], scores[tokens]) for tokens in microbatches])
            oracle = toy.oracle(context.geometry, x, kept, scores, [stack.bfloat16() for stack in model.stacks], grad)
            losses.append(_judge_loss(context, oracle, out, target))
            _judge_gradients(context, oracle, d_x, d_scores, *d_stacks)
            toy.update(model, x, d_scores, d_stacks, rate)
            drift = max(drift, abs(losses[-1] - toy.oracle_step(context.geometry, free, x, target, rate)))
        context.tick()
    if first:
        context.notes.add(
            f"loss {losses[0]:.4f} to {losses[-1]:.4f} in {toy.STEPS} steps, "
            f"at most {drift:.1e} from that of a free-running FP64 oracle"
        )


def _judge_loss(context: RankContext, oracle: ExpertPass, out: Tensor, target: Tensor) -> float:
    check, exact, slack = context.check, oracle.exact(OUT), oracle.slack(OUT)
    loss, step = toy.loss(out.double(), target), f"step {check.step + 1}"
    _compare(context, "experts", "the output", out, Bounded(exact, slack), axes("sample", "column"))
    check.near(
        "experts",
        "the loss",
        loss,
        Bounded(toy.loss(exact, target), toy.loss_slack(exact, slack, target)),
        lambda _: step,
    )
    check.output(loss.reshape(1))
    return float(loss)


def _judge_gradients(context: RankContext, oracle: ExpertPass, *gradients: Tensor) -> None:
    for name, got in zip((*DIFFERENTIABLE, *BIASES), gradients, strict=False):
        if name in EXPERT_WEIGHTS:
            what, where = f"{name}.main_grad", axes("expert", "row", "column")
        else:
            what, where = f"the gradient of {name}", axes("expert" if name in BIASES else "sample", "column")
        _compare(context, "backward", what, got, Bounded(oracle.exact(name), partial(oracle.slack, name)), where)


def _compare(context: RankContext, stage: str, what: str, got: Tensor, want: Bounded, where: Where) -> None:
    what = f"in step {context.check.step + 1}, {what}"
    context.check.near(stage, what, got, want, where, explain=partial(explain_values, got, want.exact))
