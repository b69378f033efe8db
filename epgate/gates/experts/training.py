"""Does a small MoE, trained with the subject on every rank, follow the unsharded oracle at every step?

Two trainings that round differently drift apart, by an amount that nothing bounds. So the oracle takes each step
from the weights that the subject's training has reached, with the same samples, and every element of the output,
the loss and `main_grad` must lie within one step's bound. A second, free-running oracle only reports its drift.

Rank 0 holds the router and the oracles. Each rank holds its own experts and their optimizer state.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.gates.case import Case, Setting
from epgate.gates.check import axes
from epgate.gates.experts import toy_model as toy
from epgate.gates.experts.bench import EXPERT_WEIGHTS, Bench, explain_tensor, set_main_grad
from epgate.gates.experts.sizes import small
from epgate.gates.trial import Abandoned, Trial
from epgate.oracles.experts import layer_slack
from epgate.oracles.layer import moe_layer

MICROBATCHES = 2
SAMPLES = 48  # a step


def cases(setting: Setting) -> Iterator[Case]:
    local = max(2, 8 // setting.world)
    # An `experts` subject sees only its rank's experts, and a `layer` all of them.
    experts = local * setting.world
    sizes = small(setting, SAMPLES // MICROBATCHES, experts, toy.TOP_K)
    sizes["max_tokens"] = SAMPLES // MICROBATCHES
    yield setting.case(f"{toy.STEPS} steps", None, sizes)


class _Star:
    """Rank 0 speaks to all, and all to rank 0, in lists of tensors."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.device = trial.device if trial.world > 1 and dist.get_backend(trial.group) == "nccl" else "cpu"

    def _packed(self, parts: list[Tensor]) -> Tensor:
        return torch.cat([part.detach().flatten().float().to(self.device) for part in parts])

    def _unpacked(self, flat: Tensor, like: list[Tensor]) -> list[Tensor]:
        pieces = flat.cpu().split([part.numel() for part in like])
        return [piece.view(part.shape).to(part.dtype) for piece, part in zip(pieces, like, strict=True)]

    def broadcast(self, *parts: Tensor) -> list[Tensor]:
        flat = self._packed(list(parts))
        if self.trial.world > 1:
            dist.broadcast(flat, group=self.trial.group, group_src=0)
        return self._unpacked(flat, list(parts))

    def gather(self, *parts: Tensor) -> list[Tensor]:
        """On rank 0, each part stacked by rank. Elsewhere, nothing."""
        flat, first = self._packed(list(parts)), self.trial.rank == 0
        by_rank = [flat] if self.trial.world == 1 else [torch.empty_like(flat) for _ in range(self.trial.world * first)]
        if self.trial.world > 1:
            dist.gather(flat, by_rank if first else None, group=self.trial.group, group_dst=0)
        unpacked = [self._unpacked(theirs, list(parts)) for theirs in by_rank]
        return [torch.stack(same) for same in zip(*unpacked, strict=True)]


@dataclass
class _Pass:
    """One microbatch on one rank."""

    tokens: Tensor
    counted: Tensor  # [n,K], the slots that this rank answers for
    weights: Tensor
    out: Tensor


class _Shard:
    """One rank's experts: FP32 master weights, the BF16 copies that the subject reads, and `main_grad`."""

    def __init__(self, trial: Trial, start: toy.Model) -> None:
        self.trial, geometry = trial, trial.geometry
        self.local = geometry.experts // trial.world
        if trial.declared.kind == "layer":
            self.bench = Bench(trial)
            self.experts = self.bench.local
            self.homes = torch.from_numpy(self.bench.homes)
        else:
            self.bench = Bench(trial, trial.open(toy.shard_geometry(geometry, self.local)))
            self.homes = torch.arange(geometry.experts) // self.local
            self.experts = (self.homes == trial.rank).nonzero().flatten()
        self.masters = [weights[self.experts].to(trial.device) for weights in (start.gate_up, start.down)]
        self.leaves = [master.bfloat16().requires_grad_() for master in self.masters]
        self.main_grads = [torch.zeros_like(master) for master in self.masters]
        for leaf, main_grad in zip(self.leaves, self.main_grads, strict=True):
            set_main_grad(leaf, main_grad)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor, tokens: Tensor) -> _Pass:
        trial = self.trial
        if self.bench.on_ranks:
            tokens = tokens[trial.rank :: trial.world]
            ids, counted = ids[tokens], torch.ones_like(ids[tokens], dtype=torch.bool)
        else:
            tokens = tokens[(self.homes[ids[tokens]] == trial.rank).any(dim=1)]
            ids, counted = ids[tokens] % self.local, self.homes[ids[tokens]] == trial.rank
            # Without inactive slots, a foreign one goes to another local expert with weight zero.
            spare = -1 if trial.declared.limits.inactive_slots else (ids.flip(1) + 1) % self.local
            ids = torch.where(counted, ids, spare)
        leaf = (weights[tokens] * counted).to(trial.device).requires_grad_()
        out = self.bench.forward(x[tokens].to(trial.device).requires_grad_(), ids.to(trial.device), leaf, *self.leaves)
        return _Pass(tokens, counted, leaf, out)

    def backward(self, one: _Pass, grad: Tensor) -> Tensor:
        """Accumulates into `main_grad`, and returns the gradient of the routing weights."""
        self.bench.backward(one.out, grad[one.tokens].to(self.trial.device))
        for leaf, main_grad in zip(self.leaves, self.main_grads, strict=True):
            if leaf.grad is not None:
                main_grad += leaf.grad
                leaf.grad = None
        return torch.zeros(one.counted.shape) if one.weights.grad is None else one.weights.grad.cpu() * one.counted

    def step(self, rate: float) -> None:
        for master, leaf, main_grad in zip(self.masters, self.leaves, self.main_grads, strict=True):
            master -= rate * main_grad
            leaf.data.copy_(master)
            main_grad.zero_()


def run(trial: Trial) -> None:
    task, star = toy.Task(trial.geometry, SAMPLES, trial.seed), _Star(trial)
    start, free = task.model(), task.model() if trial.rank == 0 else None
    shard, router = _Shard(trial, start), start.router
    order = torch.cat([(shard.homes == rank).nonzero().flatten() for rank in range(trial.world)]).argsort()
    losses, drift = [], 0.0
    for step in range(toy.STEPS):
        trial.check.step = step
        x, target = task.samples(step)
        ids, scores = toy.route(router, x)
        x, ids, weights, stop = star.broadcast(x, ids, scores, torch.tensor(len(trial.check.findings)))
        if stop:
            raise Abandoned
        passes = [shard.forward(x, ids, weights, tokens) for tokens in torch.arange(SAMPLES).chunk(MICROBATCHES)]
        partial = torch.zeros(x.shape)
        for one in passes:
            partial[one.tokens] = one.out.detach().float().cpu()
        out = next((by_rank.sum(dim=0) for by_rank in star.gather(partial)), partial)
        (grad,) = star.broadcast(toy.loss_gradient(out, target).bfloat16())

        d_weights = torch.zeros(weights.shape)
        for one in passes:
            d_weights[one.tokens] = shard.backward(one, grad)
        gathered = star.gather(d_weights, *shard.leaves, *shard.main_grads)
        shard.step(toy.rate(step))
        if free is not None:
            d_weights, *stacks = gathered[0].sum(dim=0), *(stack.flatten(0, 1)[order] for stack in gathered[1:])
            losses.append(_judge(trial, _Step(x, target, ids, weights, grad, out, d_weights, stacks[:2], stacks[2:])))
            toy.update_router(router, scores, d_weights, toy.rate(step))
            drift = max(drift, abs(losses[-1] - toy.oracle_step(free, x, target, toy.rate(step))))
        trial.tick()
    if losses:
        trial.notes.add(
            f"loss {losses[0]:.4f} to {losses[-1]:.4f} in {toy.STEPS} steps, "
            f"at most {drift:.1e} from that of a free-running FP64 oracle"
        )
    # The other ranks' evidence is what they sent to rank 0.
    (found,) = star.broadcast(torch.tensor(len(trial.check.findings)))
    trial.check.count("bound", int(not found))


@dataclass
class _Step:
    """What the sharded training did in one step, as rank 0 has gathered it."""

    x: Tensor
    target: Tensor
    ids: Tensor
    weights: Tensor
    grad: Tensor
    out: Tensor
    d_weights: Tensor
    experts: list[Tensor]  # the BF16 weights that the step used
    main_grads: list[Tensor]


def _judge(trial: Trial, step: _Step) -> float:
    """Returns the loss."""
    check, at = trial.check, f"at step {trial.check.step + 1},"
    inputs = step.x, step.ids, step.weights, lambda e: (step.experts[0][e], step.experts[1][e]), step.grad
    (value, _), slack = moe_layer(*inputs), layer_slack(*inputs)
    loss = toy.loss(step.out.double(), step.target)
    check.near("experts", f"{at} the output", step.out, value.out, slack.out, axes("sample", "column"))
    most = toy.loss_slack(value.out, slack.out, step.target)
    check.near("experts", f"{at} the loss", loss, toy.loss(value.out, step.target), most, lambda _: "the end")
    what = f"{at} the gradient of the routing weights"
    check.near("backward", what, step.d_weights, value.d_weights, slack.d_weights, axes("sample", "slot"))
    by_weight = (value.d_gate_up, slack.d_gate_up), (value.d_down, slack.d_down)
    for name, got, parts in zip(EXPERT_WEIGHTS, step.main_grads, by_weight, strict=True):
        zero = torch.zeros(got.shape[1:], dtype=torch.float64)
        exact, bound = (torch.stack([part.get(expert, zero) for expert in range(len(got))]) for part in parts)
        check.near(
            "backward",
            f"{at} {name}.main_grad",
            got,
            exact,
            bound,
            axes("expert", "row", "column"),
            explain=lambda wrong, got=got, exact=exact: explain_tensor(got, exact, wrong),  # type: ignore[misc]
        )
    check.output(loss.reshape(1))
    return float(loss)
