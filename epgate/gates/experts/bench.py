"""One instance of the subject on one rank, and the calls that a gate makes of it."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.batch import routes_of
from epgate.gates.core.case import RoutingSample
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.experts.owed import Owed
from epgate.gates.experts.problem import Problem
from epgate.gates.flight import dirty_beside_weights
from epgate.gates.guarded import Guarded
from epgate.gates.placement import expert_ranks, place
from epgate.gates.routing import Routes, route
from epgate.oracles.experts import DIFFERENTIABLE, EXPERT_WEIGHTS, OUT

MAIN_GRAD = "main-grad"


class Bench:
    def __init__(self, trial: RankContext, subject: Any = None) -> None:
        self.trial, self.check, self.geometry = trial, trial.check, trial.geometry
        self.subject = trial.open() if subject is None else subject
        self.on_ranks = trial.declared.kind == "layer"
        self.rank, self.world = (trial.rank, trial.world) if self.on_ranks else (0, 1)
        self.homes = expert_ranks(trial, self.subject) if self.on_ranks else np.zeros(self.geometry.experts, np.int64)
        self.local = torch.from_numpy(np.flatnonzero(self.homes == self.rank))
        self.main_grad = MAIN_GRAD in trial.declared.features
        if note := trial.params.get("note"):
            trial.notes.add(note)

    def routes(self, draw: RoutingSample | None = None, seed: int = 0) -> Routes:
        """The case's routing, or another draw's."""
        trial = self.trial
        if draw is None:
            draw, routes = trial.case.draw, routes_of(trial.scene)
        else:
            inactive = trial.declared.limits.inactive_slots
            routes = route(draw, self.geometry, self.world, trial.seed + seed, inactive_slots=inactive)
        if not self.on_ranks:
            return routes
        literal = draw.ids is not None or draw.load is not None
        return Routes(place(trial, self.subject, routes.ids, literal)[0], routes.counts)

    def owed(self, problem: Problem) -> Owed:
        return Owed(problem, problem.routes.span(self.rank), self.local if self.world > 1 else None)

    def forward(self, *inputs: Tensor) -> Tensor:
        """The subject's output for the protocol's five inputs. A malformed one ends the case."""
        tokens, slots = inputs[1].shape
        dirty_beside_weights(self.trial.device, tokens * self.geometry.hidden, tokens * slots * self.geometry.hidden)
        out: Tensor = self.trial.call("experts", self.subject.forward, *inputs)
        if not self.check.tensor("experts", "the output", out, (tokens, self.geometry.hidden), torch.bfloat16):
            raise Abandoned
        return out

    def backward(self, out: Tensor, grad: Tensor) -> None:
        detached = (
            "the output is cut off from autograd, so a rank in this state would miss the backward pass and leave its "
            'peers waiting; if there is no backward, declare limits = {"backward": False}'
        )
        if not self.check.that("backward", out.requires_grad, detached):
            raise Abandoned
        size = len(self.local) * self.geometry.hidden * self.geometry.intermediate
        weights = [size, 2 * size] if size < 2**27 else []
        dirty_beside_weights(self.trial.device, out.numel(), out.numel() * self.geometry.top_k, *weights)
        self.trial.call("backward", torch.autograd.backward, out, grad)

    def gradients_if_any(self) -> Collection[str]:
        return DIFFERENTIABLE if self.trial.declared.limits.backward else ()


class Call:
    """This rank's part of a problem. A gate may alter `inputs` and `grad` before `forward`."""

    def __init__(self, bench: Bench, problem: Problem, wants: Collection[str] = (), share: "Call | None" = None):
        """`share` is an earlier call whose expert weights, and their gradients, this one uses too."""
        self.bench, self.check, self.problem, self.wants = bench, bench.check, problem, wants
        self.span, device = problem.routes.span(bench.rank), bench.trial.device
        self.owed = bench.owed(problem)
        self.guards = {"x": Guarded.copy_of(problem.x[self.span], device)}
        self.inputs = {
            "x": self.guards["x"].tensor,
            "expert_ids": problem.ids[self.span].to(device, copy=True),
            "weights": problem.weights[self.span].to(device, copy=True),
        }
        for name in EXPERT_WEIGHTS:
            self.guards[name] = share.guards[name] if share else self._spread(name)
            self.inputs[name] = share.inputs[name] if share else self.guards[name].tensor
        self.grad = problem.grad[self.span].to(device, copy=True)
        # A gate that poisons some tokens or experts says here whose results are still owed.
        self.sound_tokens = torch.ones(len(self.grad), dtype=torch.bool)
        self.sound_experts = torch.ones(len(bench.local), dtype=torch.bool)
        self.out: Tensor

    def live_weights(self, name: str) -> Tensor:
        weights = self.problem.gate_up if name == "w_gate_up" else self.problem.down
        return weights[self.bench.local] if self.bench.on_ranks else weights

    def _live_index(self, name: str, device: torch.device) -> Tensor | None:
        """Where the live channels lie in this rank's full weights, for a gather or scatter along their axis."""
        if self.problem.channels is None:
            return None
        channels, geometry = self.problem.channels[self.bench.local].to(device), self.bench.geometry
        if name == "w_down":
            return channels[:, None, :].expand(-1, geometry.hidden, -1)
        both = torch.cat([channels, channels + geometry.intermediate], dim=1)
        return both[:, :, None].expand(-1, -1, geometry.hidden)

    def _spread(self, name: str) -> Guarded:
        live, device, geometry = self.live_weights(name), self.bench.trial.device, self.bench.geometry
        index = self._live_index(name, device)
        if index is None:
            return Guarded.copy_of(live, device)
        hidden, inner = geometry.hidden, geometry.intermediate
        shape = (len(live), hidden, inner) if name == "w_down" else (len(live), 2 * inner, hidden)
        guarded = Guarded(shape, live.dtype, device)
        guarded.tensor.zero_().scatter_(2 if name == "w_down" else 1, index, live.to(device))
        return guarded

    def live(self, stage: str, what: str, name: str, full: Tensor) -> Tensor:
        """The live channels of weights or of their gradient, on the CPU. All other channels must be zero."""
        full = full.detach()
        index = self._live_index(name, full.device)
        if index is None:
            return full.cpu()
        live = full.gather(2 if name == "w_down" else 1, index)
        for at in self.sound_experts.nonzero().flatten().tolist():
            stray = int(full[at].count_nonzero() - live[at].count_nonzero())
            where = f"expert {int(self.bench.local[at])}"
            self.check.that(stage, not stray, f"{what} at {where}: {stray} elements are not zero, where zero is due")
        return live.cpu()

    def solve(self) -> "Call":
        """The whole of a simple case: forward, backward if gradients are wanted, and every check."""
        self.forward()
        try:
            if self.wants:
                self.backward()
        finally:  # a backward that refuses does not excuse the forward
            self.judge()
        return self

    def forward(self) -> "Call":
        for name in self.wants:
            leaf = self.inputs[name].requires_grad_()
            if self.bench.main_grad and name in EXPERT_WEIGHTS and not hasattr(leaf, "main_grad"):
                set_main_grad(leaf, torch.zeros(leaf.shape, dtype=torch.float32, device=leaf.device))
        # Production weights are too large to copy; `judge` compares them with the problem's.
        watched = {n: t for n, t in self.inputs.items() if n not in EXPERT_WEIGHTS or self.problem.channels is None}
        self._before = {name: tensor.detach().clone() for name, tensor in {**watched, "grad": self.grad}.items()}
        with torch.set_grad_enabled(bool(self.wants)):
            self.out = self.bench.forward(*self.inputs.values())
        self._first = self.out.detach().clone()
        self._returned = False
        return self

    def backward(self) -> "Call":
        self.bench.backward(self.out, self.grad)
        self._returned = True
        return self

    def judge(self, *, expert_gradients: bool = True) -> None:
        """Everything against the oracle: the output, any gradients, and that nothing else changed."""
        self.owed.judge(self.check, OUT, "the output", self._first, self.sound_tokens)
        self.judge_untouched()
        if not self._returned:
            return
        for name, what in (("x", "x"), ("weights", "the routing weights")):
            if (got := self.gradient(name)) is not None:
                self.owed.judge(self.check, name, f"the gradient of {what}", got, self.sound_tokens)
        for name in EXPERT_WEIGHTS if expert_gradients else ():
            self.judge_expert_gradient(name, self.owed)

    def judge_untouched(self) -> None:
        self.check.bits("experts", "the output, overwritten by a later call,", self.out, self._first)
        for name, now in {**self.inputs, "grad": self.grad}.items():
            what = f"the input {name}, changed by the call,"
            if name in self._before:
                self.check.bits("experts", what, now, self._before[name])
            else:
                got = self.live("experts", what, name, now)[self.sound_experts]
                self.check.bits("experts", what, got, self.live_weights(name)[self.sound_experts])
        for name, guard in self.guards.items():
            guard.check(self.check, "experts", name)

    def judge_expert_gradient(self, name: str, owed: Owed, rigid: bool = False) -> None:
        """`owed` is this call's, or that of a problem whose microbatches have all added to the gradient."""
        if (got := self.gradient(name)) is not None:
            what = f"what was added to {name}.main_grad" if self.bench.main_grad else f"the gradient of {name}"
            owed.judge(self.check, name, what, self.live("backward", what, name, got), self.sound_experts, rigid)

    def gradient(self, name: str) -> Tensor | None:
        """None if it was not asked for, or is missing; the latter is a finding, unless no token could give one."""
        if name not in self.wants:
            return None
        leaf = self.inputs[name]
        if self.bench.main_grad and name in EXPERT_WEIGHTS:
            twice = f'{name} got a .grad, though the subject declares "{MAIN_GRAD}"; a trainer would count it twice'
            self.check.that("backward", leaf.grad is None, twice)
            got = getattr(leaf, "main_grad", None)
            return got if self.check.tensor("backward", f"{name}.main_grad", got, leaf.shape, torch.float32) else None
        if leaf.grad is not None:
            return leaf.grad
        if name in EXPERT_WEIGHTS:
            self.check.fail("backward", f"{name} got no gradient; experts with no rows must get zeros, not none")
        elif (self.problem.routes.ids[self.span] >= 0).any():
            self.check.fail("backward", f"{name} got no gradient")
        return None


def set_main_grad(weight: Tensor, accumulator: Tensor) -> None:
    weight.main_grad = accumulator  # type: ignore[attr-defined]
