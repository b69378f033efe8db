"""Makes an `experts` or `layer` subject sum given terms, so that its arithmetic can be read from outside."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.check import NotMeasured
from epgate.gates.core.chunks import Ints
from epgate.gates.core.driver import Instance
from epgate.gates.experts.batch import ExpertBatch
from epgate.gates.experts.diagonal import zero_weights
from epgate.gates.experts.form import exact_point
from epgate.gates.inputs import rows
from epgate.gates.inputs.routing import Routes
from epgate.gates.quantised import terms as quantised_terms
from epgate.subjects.protocols import Geometry

# A GEMM may flush subnormals, so tokens with one are passed larger, and their weights smaller, by this much.
_LIFT = 2.0**40


def weighted_sum(instance: Instance, terms: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The subject's BF16 output [T,H], on the CPU, when expert `ids[t,k]` gives token t exactly the row `terms[t,k]`.

    `terms` is BF16 [T,K,H], `ids` int64 [T,K] and `weights` FP32 [T,K]. Ids name experts, and -1 is an inactive slot.
    A token's ids must be distinct and the terms of its active slots finite. A term of -0 arrives as +0.
    Where the activation cannot be 1, terms must be of moderate size, and arrive as `arriving` says. In a quantised
    format they must be as it gives them.

    Token t opens channel t alone, with activation 1, so each expert returns column t of its down projection. Any T
    will do: it takes one call for every min(H, I, max_tokens) tokens. Every rank of a `layer` passes the same
    arguments, sends all of the tokens, and gets the whole result. A subject that applies its routing weights before
    the down projection shows as one that narrows them to BF16. No value is judged.

    With the output come the ids, less the routes that lie past a declared capacity.
    """
    geometry, world = instance.geometry, instance.world
    terms = terms.masked_fill(ids[:, :, None] < 0, 0.0)
    subnormal = ((terms != 0) & (terms.abs() < torch.finfo(torch.bfloat16).tiny)).flatten(1).any(dim=1)
    lift, quantised = torch.where(subnormal, _LIFT, 1.0)[:, None], geometry.format != "bf16"
    if quantised:  # many tokens' terms share a scale
        lift = 2.0 ** -quantised_terms.largest_exponent(terms)[:, :, 0]
    terms, weights = (terms.float() * lift[:, :, None]).bfloat16(), weights / lift
    results, kept = [terms.new_zeros(0, geometry.hidden)], [ids[:0]]
    most = min(geometry.intermediate, geometry.hidden, geometry.max_tokens)
    if quantised and not (most := quantised_terms.tokens_a_call(geometry)):
        raise NotMeasured(f"in {geometry.format}, experts of this form and size cannot return given terms exactly")
    for part in torch.arange(len(ids)).split(most) if len(ids) else ():
        x = rows.table((quantised_terms.tokens if quantised else torch.eye)(len(part), geometry.hidden))
        batch = ExpertBatch(
            routes=Routes(ids[part].repeat(world, 1).numpy(), np.full(world, len(part))),
            weights=weights[part].repeat(world, 1),
            x=x,
            grad=x,
            experts=partial(
                quantised_terms.returning if quantised else _returning, geometry, terms[part], ids[part].numpy()
            ),
            literal=True,
        )
        call = instance.call(batch).run(oracle=False)
        results.append(call.out.detach().to("cpu", copy=True))
        kept.append(torch.from_numpy(call.ids))
        instance.context.tick()
    return torch.cat(results), torch.cat(kept)


def arriving(geometry: Geometry, terms: Tensor) -> Tensor:
    """The nearest terms that an expert can return: BF16 weights times an activation that may be no power of two."""
    if geometry.format != "bf16":
        return quantised_terms.storable(terms)
    activation = exact_point(geometry).activation
    return terms / activation * activation


def _returning(geometry: Geometry, terms: Tensor, ids: Ints, some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
    (gate_up, down), at = zero_weights(geometry, len(some), device), torch.arange(len(ids), device=device)
    point = exact_point(geometry)
    gate_up[:, at, at] = point.gate
    if geometry.activation.gated:
        gate_up[:, geometry.intermediate + at, at] = point.up
    expert, token, slot = torch.from_numpy(some[:, None, None] == ids).nonzero(as_tuple=True)
    down[expert.to(device), :, token.to(device)] = (terms[token, slot] / point.activation).to(device)
    return gate_up, down
