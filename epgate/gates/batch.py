"""The whole world's input for one round trip.

The experts are scripted: what they return, and the gradient that they send back, is given here and does not
depend on what they were sent. So each stage is judged alone, and a combine can be fed any terms at all.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from epgate.gates import fields
from epgate.gates.core.case import InputSpec
from epgate.gates.fields import Field
from epgate.gates.routing import Routes, route
from epgate.gates.witnesses import witnesses
from epgate.subjects.protocols import Geometry

WITNESS_TOKENS = 13  # a prime, so that each one meets every position on some rank


@dataclass(frozen=True)
class Batch:
    routes: Routes
    weights: Tensor  # FP32 [G,K]
    x: Field  # by token
    outputs: Field  # by token and slot: the expert's unweighted output
    grad: Field  # by token: the gradient of the combined output
    row_grads: Field  # by token and slot: the gradient that the expert gives its input row
    exact: bool = False  # every order and every rounding gives the same answer
    literal: bool = False  # the ids name experts; otherwise they name places, and follow the subject's placement


def routes_of(scene: InputSpec) -> Routes:
    case = scene.case
    return route(case.draw, case.geometry, scene.world, scene.seed, inactive_slots=scene.declared.limits.inactive_slots)


def random_batch(scene: InputSpec, routes: Routes | None = None) -> Batch:
    """Weights do not sum to 1, inactive slots have one too, and a few are zero or negative."""
    routes = routes or routes_of(scene)
    rng = np.random.default_rng([scene.seed, 1])
    weights = rng.uniform(0.1, 1.5, routes.ids.shape).astype(np.float32)
    weights.flat[5::23] *= -1
    weights.flat[11::37] = 0
    x, outputs, grad, row_grads = (fields.noise(4 * scene.seed + n, scene.case.geometry.hidden) for n in range(4))
    literal = scene.case.draw.ids is not None or scene.case.draw.load is not None
    return Batch(routes, torch.from_numpy(weights), fields.stamped(x), outputs, grad, row_grads, literal=literal)


def exact_batch(scene: InputSpec, routes: Routes | None = None) -> Batch:
    """Small whole numbers and weights that are powers of two: no partial sum needs more than BF16's 8 bits."""
    batch = random_batch(scene, routes)
    hidden, k = scene.case.geometry.hidden, scene.case.geometry.top_k
    spread = 2 if k <= 64 else 0
    powers = np.random.default_rng([scene.seed, 2]).integers(0, spread + 1, batch.routes.ids.shape) - 1
    return replace(
        batch,
        weights=torch.from_numpy(np.exp2(powers).astype(np.float32)),
        outputs=fields.integers(4 * scene.seed + 1, hidden, max(1, (256 >> spread) // k)),
        grad=fields.integers(4 * scene.seed + 2, hidden, 7),
        row_grads=fields.integers(4 * scene.seed + 3, hidden, max(1, 256 // k)),
        exact=k <= 256,
    )


def witness_tokens(family: str, geometry: Geometry, seed: int) -> tuple[Tensor, Tensor]:
    """BF16 terms [T,K,H] and FP32 weights [T,K], for T = `WITNESS_TOKENS`."""
    # Crafting is dearer than hashing, so a wide row repeats a narrower pattern, of a length that no tile divides.
    width = min(geometry.hidden, 509)
    terms, weights = witnesses(family, WITNESS_TOKENS, geometry.top_k, width, seed)
    return terms[:, :, torch.arange(geometry.hidden) % width], weights


def witness_batch(scene: InputSpec, family: str, routes: Routes | None = None) -> Batch:
    batch = random_batch(scene, routes)
    terms, weights = witness_tokens(family, scene.case.geometry, scene.seed)
    return replace(
        batch,
        weights=weights[torch.arange(len(batch.weights)) % WITNESS_TOKENS],
        outputs=fields.table(terms),
        grad=fields.scaled(batch.grad, 2.0**-30) if family == "lone" else batch.grad,  # far below FP16
        row_grads=fields.table((terms.float() * weights.log2().floor().exp2().nan_to_num(1)[:, :, None]).bfloat16()),
    )


def sharp_batch(scene: InputSpec, routes: Routes | None = None) -> Batch:
    """The data that hides least.

    For a declared program, witnesses and noise take turns. For a free order every sum is exact, and every other
    token has one term a column, so that its weights can use all their bits.
    """
    plain = random_batch(scene, routes)
    even = torch.arange(len(plain.weights)) % 2 == 0
    if scene.declared.reduction == "any_order":
        whole = exact_batch(scene, plain.routes)
        lone = fields.one_slot_a_column(whole.outputs, scene.case.geometry.top_k)
        weights = torch.where(even[:, None], whole.weights, plain.weights)
        return replace(whole, weights=weights, outputs=fields.either(even, whole.outputs, lone))
    crafted = witness_batch(scene, "cancelling", plain.routes)
    return replace(
        plain,
        weights=torch.where(even[:, None], crafted.weights, plain.weights),
        outputs=fields.either(even, crafted.outputs, plain.outputs),
    )
