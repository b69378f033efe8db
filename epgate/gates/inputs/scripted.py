"""Batches for subjects that sum rows which others computed.

The experts are scripted: what they return, and the gradient that they send back, is given here and does not
depend on what they were sent. So each stage is judged alone, and a combine can be fed any terms at all.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import InputSpec
from epgate.gates.core.check import NAN
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch, from_a_file, softmax_weights
from epgate.gates.inputs.routing import Routes, routes_of
from epgate.gates.inputs.rows import INFINITY, Rows
from epgate.gates.inputs.witnesses import FAMILIES, witnesses
from epgate.subjects.protocols import Geometry

WITNESS_TOKENS = 13  # a prime, so that each one meets every position on some rank
POISON_EVERY = 5
LAYOUTS = ("shuffled among padding", "by expert", "by token")  # of the rows that a combine is given
FIXED = "fixed"  # shuffled among as many rows whatever the routing, as a CUDA graph needs


@dataclass(frozen=True, kw_only=True)
class ScriptedBatch(Batch):
    sources = ("x", "grad", "outputs", "row_grads")
    summed = "outputs"

    outputs: Rows  # by token and slot: the expert's unweighted output
    row_grads: Rows  # by token and slot: the gradient that the expert gives its input row
    exact: bool = False  # every order and every rounding gives the same answer
    layout: str = LAYOUTS[0]


def random_batch(spec: InputSpec, routes: Routes | None = None) -> ScriptedBatch:
    """Weights do not sum to 1, inactive slots have one too, and a few are zero or negative."""
    routes = routes or routes_of(spec)
    weights = np.random.default_rng([spec.seed, 1]).uniform(0.1, 1.5, routes.ids.shape).astype(np.float32)
    weights.flat[5::23] *= -1
    weights.flat[11::37] = 0
    x, outputs, grad, row_grads = (rows.noise(4 * spec.seed + n, spec.geometry.hidden) for n in range(4))
    size = len(weights), spec.geometry.hidden
    return ScriptedBatch(
        routes=routes,
        weights=torch.from_numpy(weights),
        x=rows.tabulated(rows.stamped(x), *size),
        grad=rows.tabulated(grad, *size),
        outputs=outputs,
        row_grads=row_grads,
        literal=from_a_file(spec),
        layout=spec.case.params.get("layout", LAYOUTS[0]),
    )


def whole_batch(spec: InputSpec, routes: Routes | None = None) -> ScriptedBatch:
    """Small whole numbers and weights that are powers of two: no partial sum needs more than BF16's 8 bits."""
    batch, hidden, k = random_batch(spec, routes), spec.geometry.hidden, spec.geometry.top_k
    spread = 2 if k <= 64 else 0
    powers = np.random.default_rng([spec.seed, 2]).integers(0, spread + 1, batch.routes.ids.shape) - 1
    return replace(
        batch,
        weights=torch.from_numpy(np.exp2(powers).astype(np.float32)),
        outputs=rows.integers(4 * spec.seed + 1, hidden, max(1, (256 >> spread) // k)),
        grad=rows.integers(4 * spec.seed + 2, hidden, 7),
        row_grads=rows.integers(4 * spec.seed + 3, hidden, max(1, 256 // k)),
        exact=k <= 256,
    )


def witness_tokens(family: str, geometry: Geometry, seed: int) -> tuple[Tensor, Tensor]:
    """BF16 terms [T,K,H] and FP32 weights [T,K], for T = `WITNESS_TOKENS`."""
    # Crafting is dearer than hashing, so a wide row repeats a narrower pattern, of a length that no tile divides.
    width = min(geometry.hidden, 509)
    terms, weights = witnesses(family, WITNESS_TOKENS, geometry.top_k, width, seed)
    return terms if width == geometry.hidden else terms[:, :, torch.arange(geometry.hidden) % width], weights


def witness_batch(family: str, spec: InputSpec, routes: Routes | None = None) -> ScriptedBatch:
    batch = random_batch(spec, routes)
    terms, weights = witness_tokens(family, spec.geometry, spec.seed)
    return replace(
        batch,
        weights=weights[torch.arange(len(batch.weights)) % WITNESS_TOKENS],
        outputs=rows.table(terms),
        grad=rows.scaled(batch.grad, torch.tensor([2.0**-30])) if family == "lone" else batch.grad,  # far below FP16
        row_grads=rows.table(terms.float() * weights.log2().floor().exp2().nan_to_num(1)[:, :, None]),
    )


def sharp_batch(spec: InputSpec, routes: Routes | None = None) -> ScriptedBatch:
    """The data that hides least.

    For a declared program, witnesses and noise take turns. For a free order every sum is exact, and every other
    token has one term a column, so that its weights can use all their bits.
    """
    noisy = random_batch(spec, routes)
    even = torch.arange(len(noisy.weights)) % 2 == 0
    if spec.declared.reduction == "any_order":
        whole = whole_batch(spec, noisy.routes)
        lone = rows.one_slot_a_column(whole.outputs, spec.geometry.top_k)
        weights = torch.where(even[:, None], whole.weights, noisy.weights)
        return replace(whole, weights=weights, outputs=rows.either(even, whole.outputs, lone))
    terms, weights = witness_tokens("cancelling", spec.geometry, spec.seed)
    return replace(
        noisy,
        weights=torch.where(even[:, None], weights[torch.arange(len(even)) % WITNESS_TOKENS], noisy.weights),
        outputs=rows.either(even, rows.table(terms), noisy.outputs),
    )


def _sensitive(spec: InputSpec, routes: Routes) -> ScriptedBatch:
    # A free order may follow a token's own rows, so those keep their order.
    return replace(witness_batch("cancelling", spec, routes), layout="by expert")


def _ordinary(spec: InputSpec, routes: Routes) -> ScriptedBatch:
    x, outputs, grad, row_grads = (rows.normal(4 * spec.seed + n, spec.geometry.hidden) for n in range(4))
    batch = replace(random_batch(spec, routes), weights=softmax_weights(spec, routes), layout="by expert")
    return replace(batch, x=rows.stamped(x), outputs=outputs, grad=grad, row_grads=row_grads)


def _repeated(spec: InputSpec, routes: Routes) -> ScriptedBatch:
    """An expert cannot tell the rows of a repeated id apart, so they hold the same values and are due one gradient."""
    # Those rows would turn a lone term into several.
    batch = (whole_batch if spec.declared.reduction == "any_order" else sharp_batch)(spec, routes)
    if not spec.case.params.get("wants"):
        return batch
    return replace(batch, weights=batch.weights[:, :1].expand_as(batch.weights).contiguous())


def _unweighted(spec: InputSpec, routes: Routes) -> ScriptedBatch:
    """No zero weights: whether 0 times infinity is skipped or NaN is not the question."""
    batch = random_batch(spec, routes)
    return replace(batch, weights=batch.weights.abs().clamp(min=0.125))


def _patterns(spec: InputSpec, routes: Routes) -> ScriptedBatch:
    batch, patterns = random_batch(spec, routes), rows.patterns(spec.geometry.hidden)
    return replace(
        batch,
        x=rows.stamped(patterns) if spec.declared.wire == "bf16" else batch.x,
        weights=torch.ones_like(batch.weights),
        outputs=lambda tokens, slots: patterns(tokens, slots).masked_fill((slots != 0)[:, None], 0.0),
    )


def _poisoned_tokens(spec: InputSpec, routes: Routes) -> ScriptedBatch:
    batch = _unweighted(spec, routes)
    x = rows.blanks(rows.stamped(rows.poisoned(batch.x, POISON_EVERY))) if spec.declared.wire == "bf16" else batch.x
    return replace(batch, x=x, outputs=rows.blanks(rows.poisoned(batch.outputs, POISON_EVERY)))


def _poisoned_gradients(spec: InputSpec, routes: Routes) -> ScriptedBatch:
    batch = _unweighted(spec, routes)
    grad, row_grads = (rows.poisoned(source, POISON_EVERY) for source in (batch.grad, batch.row_grads))
    return replace(batch, grad=grad, row_grads=row_grads)


def junk_weights(batch: Batch, hit: Tensor) -> Tensor:
    """The batch's routing weights, with NaN and infinities where `hit` [G,K]."""
    junk = torch.tensor([NAN, INFINITY, -INFINITY])[torch.arange(batch.weights.numel()) % 3]
    return junk.view_as(batch.weights).where(hit, batch.weights)


def _poisoned_weights(every: int, spec: InputSpec, routes: Routes) -> ScriptedBatch:
    """On inactive slots, and on all slots of every `every`-th token."""
    batch, hit = _unweighted(spec, routes), torch.from_numpy(routes.ids < 0)
    if every:
        hit[::every] = True
    return replace(batch, weights=junk_weights(batch, hit))


VALUES: dict[str, Callable[[InputSpec, Routes], ScriptedBatch]] = {
    "exact": sharp_batch,
    "sensitive": _sensitive,
    "ordinary": _ordinary,
    "repeated ids": _repeated,
    "noise": random_batch,
    "whole numbers": whole_batch,
    "patterns": _patterns,
    "NaN tokens": _poisoned_tokens,
    "NaN gradients": _poisoned_gradients,
    "NaN weights": partial(_poisoned_weights, POISON_EVERY),
    "NaN inactive weights": partial(_poisoned_weights, 0),
    **{family: partial(witness_batch, family) for family in FAMILIES},
}
