"""The batches of the experts' driver, for quantised weights."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.experts.batch import ExpertBatch, one_slot, ordinary_batch, sensitive_batch
from epgate.gates.experts.payloads import Build, poisoned_experts, poisoned_tokens
from epgate.gates.experts.sparse import sparse_batch
from epgate.gates.experts.steps import Steps
from epgate.gates.experts.whole import whole_batch
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes, covering_routes
from epgate.gates.quantised.encoding import Spread
from epgate.gates.quantised.every_code import every_code_batch
from epgate.gates.quantised.lossless import has_lossless_batch, lossless_batch
from epgate.gates.quantised.stacks import quantises_activations
from epgate.oracles.quantised import INSTRUCTION


def _steps(x: float, down: float) -> Steps:
    return Steps(x=x, gate=Steps.gate / x, up=Steps.up / x, down=down)


_USUAL = _steps(2.0**9, 2.0**-6)  # x is large, so that the weights, and so their scales, are of a checkpoint's size


def exact_batch(spec: InputSpec, routes: Routes, steps: Steps = _USUAL) -> ExpertBatch:
    if not quantises_activations(spec.geometry):
        return replace(whole_batch(spec, routes, steps), encoding=Spread(spec.seed))
    if not has_lossless_batch(spec.geometry):
        return few_terms_batch(spec, routes)
    batch = lossless_batch(spec, routes, steps)
    # With a drift each slot adds to the bound, until at a model's I and K it allows an output of zero.
    return one_slot(batch, 2, first=1) if batch.drift and not spec.geometry.weight_on_input else batch


def _covering_batch(spec: InputSpec, routes: Routes) -> ExpertBatch:
    batch = exact_batch(spec, routes)
    return replace(batch, weights=batch.weights.masked_fill(batch.weights == 0, Steps.weights))


def few_terms_batch(spec: InputSpec, routes: Routes) -> ExpertBatch:
    """Sparse experts. Where x may be quantised it has four bits and anchors, so only the activation loses anything."""
    batch, hidden = one_slot(sparse_batch(spec, routes), 2), spec.geometry.hidden
    if not quantises_activations(spec.geometry):
        return batch
    sizes = (torch.arange(8.0, 16) * 2.0 ** torch.arange(-6.0, -2)[:, None]).flatten()
    values = rows.picked(spec.seed, hidden, torch.cat([sizes, -sizes]))
    anchors = rows.picked(spec.seed + 1, hidden, torch.tensor([3.5, -3.5, 7.0, -7.0, 14.0]))

    def x(tokens: Tensor, slots: Tensor) -> Tensor:
        anchored = torch.arange(hidden, device=tokens.device) % INSTRUCTION == 0
        return anchors(tokens, slots).where(anchored, values(tokens, slots))

    return replace(batch, x=x)


def sweeping_batch(spec: InputSpec, routes: Routes) -> ExpertBatch:
    """Gate and up values from far inside the activation's bends to far past them."""
    batch = one_slot(few_terms_batch(spec, routes), 1)
    return replace(batch, x=rows.scaled(batch.x, 2.0 ** torch.arange(-4.0, 5)))


def _saturating_batch(spec: InputSpec, routes: Routes) -> ExpertBatch:
    """Each token's largest values have one significand, and the tokens go through all of them. Just under a power of
    two a scale can leave them past 448, and a fixed scale leaves the outliers far past it."""
    batch, tokens = one_slot(sparse_batch(spec, routes), 1), np.arange(len(routes.ids))
    largest = (255 - tokens * 5 % 128) / 128 * 2.0 ** (tokens % 4 * 4 - 2)
    signs = rows.picked(spec.seed, spec.geometry.hidden, torch.tensor([1.0, -1.0, 1.0, 0.5, -0.125, 2.0**-10]))
    return replace(batch, x=rows.scaled(signs, torch.from_numpy(largest)))


VALUES: dict[str, Build] = {
    "exact": exact_batch,
    "sensitive": sensitive_batch,
    "ordinary": ordinary_batch,
    "sparse": few_terms_batch,
    "repeated ids": exact_batch,
    "every weight": lambda spec, routes: _covering_batch(spec, covering_routes(spec)),
    "every weight alone": lambda spec, routes: one_slot(_covering_batch(spec, covering_routes(spec, alone=True)), 1),
    "every code": every_code_batch,
    "subnormal scales": partial(every_code_batch, subnormal=True),
    "saturating": _saturating_batch,
    "all bits": lambda spec, routes: one_slot(sparse_batch(spec, routes), 1),
    "NaN tokens": partial(poisoned_tokens, exact_batch),
    "NaN experts": partial(poisoned_experts, exact_batch),
    # Far outside FP16 at one end. At the other, recipes put floors under their scales.
    "large values": partial(exact_batch, steps=_steps(2.0**20, 2.0**12)),
    "small values": partial(exact_batch, steps=_steps(2.0**-4, 2.0**-34)),
}
