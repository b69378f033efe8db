"""What an ordinary tolerance test sees: one forward and backward on random, balanced input. It is no gate."""

from functools import partial

import torch
from torch import Tensor

from epgate.gates.core.context import RankContext
from epgate.gates.redundant.flights import forward
from epgate.gates.redundant.inputs import dense, routes_named
from epgate.gates.redundant.loaded import home_experts
from epgate.gates.redundant.unsharded import Unsharded


def plain_run(trial: RankContext) -> list[tuple[Tensor, Tensor]]:
    """(got, FP64 reference) on the CPU: this rank's output, then its gradients of x, routing weights and experts."""
    routes, home = routes_named(trial.scene, "balanced"), home_experts(trial)
    trains = trial.declared.limits.backward and trial.params.get("gradients", True)
    generator, mine = torch.Generator().manual_seed(trial.seed), routes.span(trial.rank)
    tokens, grad = torch.randn(2, len(routes.ids), trial.geometry.hidden, generator=generator).bfloat16()
    scores = torch.randn(routes.ids.shape, generator=generator).softmax(dim=1)
    whole = Unsharded(tokens, torch.from_numpy(routes.ids), scores, grad, partial(dense, trial.scene))

    subject = trial.open()
    own = [weight.to(trial.device).requires_grad_(trains) for weight in whole.source(torch.tensor(home))]
    layer = trial.call("setup", subject.load, *own)
    x, ids, weights = whole.inputs(mine, trial.device)
    out = trial.call("combine", forward, subject, layer, x.requires_grad_(trains), ids, weights.requires_grad_(trains))
    exact, _ = whole.of_tokens(mine)
    pairs = [(out, exact.out)]
    if trains:
        trial.call("backward", torch.autograd.backward, out, grad[mine].to(trial.device))
        for leaf, reference in ((x, exact.d_x), (weights, exact.d_weights)):
            pairs.append((torch.zeros_like(leaf) if leaf.grad is None else leaf.grad, reference))
        rows, (exact, _) = trial.call("backward", subject.grad_rows, layer), whole.of_experts(home)
        for expert, d_down in exact.d_down.items():
            gate, up, down = rows[expert]
            pairs += [(torch.cat([gate, up]), exact.d_gate_up[expert]), (down, d_down)]
    return [(got.detach().to("cpu", copy=True), reference) for got, reference in pairs]
