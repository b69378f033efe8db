"""A batch written out in full, so that it can be cut down, kept in a file and run again."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.block.batch import BlockBatch, Branch
from epgate.gates.block.gating import Gating
from epgate.gates.capture.calls import run_captured
from epgate.gates.capture.reference import token_chunks
from epgate.gates.capture.routing import RealRouting
from epgate.gates.core.case import InputSpec, resized
from epgate.gates.core.chunks import CPU, Ints
from epgate.gates.core.context import RankContext
from epgate.gates.experts.batch import ExpertBatch, ExpertWeights, Wiring
from epgate.gates.experts.form import shapes
from epgate.gates.inputs import rows
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.held import Held, Tensors
from epgate.gates.inputs.own_checks import OWN_CHECKS
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.scripted import LAYOUTS, ScriptedBatch
from epgate.gates.quantised.encoding import Calibrated
from epgate.gates.quantised.stacks import stack_types, weights_as_given
from epgate.gates.round_trip import round_trip
from epgate.gates.router.batch import RouterBatch
from epgate.gates.wgrad.batch import WgradBatch
from epgate.oracles.experts import BIASES, EXPERT_WEIGHTS
from epgate.oracles.formats.layout import Stored
from epgate.oracles.router import Precision
from epgate.subjects.protocols import Geometry, RouterForm, block_shapes

# These have one entry for each of the world's G tokens, sorted by `ranks`.
BY_TOKEN = (
    *("ranks", "expert_ids", "weights", "x", "output_gradient"),
    *("expert_outputs", "row_gradients", "logits", "act_rows", "grad_rows", "spoilt"),
)
WIRED = ("wired_gate_up", "wired_down")  # the expert weights without those that cancel, for the oracle
_SCALES = ("s_gate_up", "s_down"), ("g_gate_up", "g_down")
BY_EXPERT = (*EXPERT_WEIGHTS, *BIASES, *WIRED, *_SCALES[0], *_SCALES[1])
_GATING = {"w_router": "weight", "router_bias": "bias", "logit_bias": "logit_bias", "expert_scale": "expert_scale"}
_SHARED = ("shared_gate_up", "shared_down")
_WHOLE_STACKS = 8 << 20  # bytes

Params = Mapping[str, Any]
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


def layout(tokens: int, geometry: Geometry, params: Params) -> Layout:
    """What a file must hold. A stack of experts may come as entries such as `w_down.7`, with idle ones left out."""
    sort, narrow, wide = params.get("batch", "scripted"), torch.bfloat16, torch.float32
    slots, row = (tokens, geometry.top_k), ((tokens, geometry.hidden), torch.bfloat16)
    found: Layout = {"ranks": ((tokens,), torch.int64)}
    if sort == "router":
        bias: Layout = {"router_bias": ((geometry.experts,), wide)} if geometry.router.bias else {}
        return found | {"logits": ((tokens, geometry.experts), wide), "output_gradient": (slots, narrow)} | bias
    stacks: Layout = {name: ((geometry.experts, *size), dtype) for name, (size, dtype) in stack_types(geometry).items()}
    if sort == "block":
        found |= {
            name: (size, wide if name == "router_bias" else narrow) for name, size in block_shapes(geometry).items()
        }
        return found | stacks | {"x": row, "output_gradient": row}
    found["expert_ids"], by_slot = (slots, torch.int64), ((*slots, geometry.hidden), narrow)
    if sort == "wgrad":
        return found | {"act_rows": ((*slots, geometry.intermediate), narrow), "grad_rows": by_slot}
    found |= {"weights": (slots, wide), "x": row, "output_gradient": row}
    if sort == "scripted":
        return found | {"expert_outputs": by_slot, "row_gradients": by_slot}
    if params.get("units"):
        stacks |= {
            wired: (block_shapes(geometry)[name], narrow) for wired, name in zip(WIRED, EXPERT_WEIGHTS, strict=True)
        }
    return found | stacks | {"spoilt": ((tokens,), torch.bool)}


def params_of(batch: Batch) -> dict[str, Any]:
    """All that is no tensor."""
    found: dict[str, Any] = {"exact": getattr(batch, "exact", False), "literal": batch.literal}
    match batch:
        case ScriptedBatch():
            return found | {"batch": "scripted", "layout": batch.layout}
        case WgradBatch():
            return found | {"batch": "wgrad", "unit": batch.unit}
        case RouterBatch():
            return found | {"batch": "router", "small_scores": batch.precision.small_scores}
        case BlockBatch():
            exact = [bool(branch and branch.exact) for branch in (batch.routed, batch.shared)]
            return found | {"batch": "block", "exact_branches": exact}
        case ExpertBatch(wiring=wiring):
            found |= {"units": dict(wiring.units), "inexact": sorted(wiring.inexact)} if wiring else {}
            return found | {"batch": "experts", "drift": batch.drift, "spoilt_experts": batch.spoilt_experts.tolist()}
    raise TypeError(f"a {type(batch).__name__} cannot be written out")


def written_bytes(batch: Batch, geometry: Geometry) -> int:
    experts, sizes = _held_experts(batch, geometry), _sizes(batch, geometry)
    share = 1.0 if experts is None else len(experts) / geometry.experts
    return round(sum(size * (share if name in BY_EXPERT else 1.0) for name, size in sizes.items()))


def _sizes(batch: Batch, geometry: Geometry) -> dict[str, int]:
    due = layout(len(batch.weights), geometry, params_of(batch))
    return {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in due.items()}


def _held_experts(batch: Batch, geometry: Geometry) -> Ints | None:
    """None for all, if they are small. Otherwise those that a token may go to."""
    if sum(size for name, size in _sizes(batch, geometry).items() if name in BY_EXPERT) <= _WHOLE_STACKS:
        return None
    if not (isinstance(batch, BlockBatch) and batch.routed.gating):
        return np.unique(batch.routes.ids[batch.routes.ids >= 0])
    routing, busy = RealRouting(batch.routed.gating, batch.x, geometry.top_k, CPU), torch.tensor(False)
    for tokens in token_chunks(np.arange(len(batch.weights)), geometry.hidden, CPU):
        busy = busy | routing.router(tokens).contenders(geometry.top_k).any(dim=0)
    return np.flatnonzero(busy.numpy())


def write_out(batch: Batch, geometry: Geometry) -> Tensors:
    (count, k), experts = batch.routes.ids.shape, _held_experts(batch, geometry)
    tokens, due = np.arange(count), layout(count, geometry, params_of(batch))

    def by_slot(source: rows.Rows) -> Tensor:
        flat = rows.rows_at(source, np.repeat(tokens, k), CPU, np.tile(np.arange(k), count))
        return flat.view(count, k, flat.shape[1])

    found = {
        "ranks": torch.from_numpy(np.repeat(np.arange(len(batch.routes.counts)), batch.routes.counts)),
        "expert_ids": torch.from_numpy(batch.routes.ids),
        "weights": batch.weights,
        "x": rows.rows_at(batch.x, tokens, CPU),
        "output_gradient": rows.rows_at(batch.grad, tokens, CPU),
    }
    match batch:
        case ScriptedBatch():
            found |= {"expert_outputs": by_slot(batch.outputs), "row_gradients": by_slot(batch.row_grads)}
        case WgradBatch():
            found |= {"act_rows": by_slot(batch.x), "grad_rows": by_slot(batch.grad)}
        case RouterBatch():
            found |= {"logits": found["x"].float()} | ({} if batch.bias is None else {"router_bias": batch.bias})
        case ExpertBatch():
            found |= _stacks(batch, geometry, experts) | {"spoilt": torch.tensor(np.isin(tokens, batch.spoilt_tokens))}
        case BlockBatch(routed=routed, shared=shared):
            found |= _stacks(routed.experts, geometry, experts)
            found |= {name: getattr(routed.gating, field) for name, field in _GATING.items()}
            if shared:
                pair = shared.experts.experts(np.zeros(1, np.int64), CPU)
                found |= {name: weight[0] for name, weight in zip(_SHARED, pair, strict=True)}
                found |= {"shared_gate": shared.gating.weight} if shared.gating else {}
    # A file may not hold two names for the same memory.
    return {name: tensor.clone() for name, tensor in found.items() if name.partition(".")[0] in due}


def _stacks(batch: ExpertBatch, geometry: Geometry, experts: Ints | None) -> dict[str, Tensor]:
    some, found = np.arange(geometry.experts) if experts is None else experts, dict[str, Tensor]()
    if geometry.bias:
        found |= {name: torch.zeros(len(some), *shapes(geometry)[name], dtype=torch.bfloat16) for name in BIASES}
    found |= weights_as_given(batch, geometry, some, CPU) if len(some) else {}
    sources = {BIASES: batch.biases, WIRED: batch.wiring and batch.wiring.weights}
    for names, source in sources.items():
        found |= dict(zip(names, source(some, CPU), strict=True)) if source and len(some) else {}
    if experts is None:
        return found
    return {f"{name}.{expert}": stack[at] for name, stack in found.items() for at, expert in enumerate(some)}


def read_in(held: Held, spec: InputSpec) -> Batch:
    geometry, params, ranks = spec.geometry, spec.case.params, held["ranks"].numpy()
    sort, count = params.get("batch", "scripted"), len(ranks)
    ids = held["expert_ids"].numpy() if "expert_ids" in held else np.zeros((count, geometry.top_k), np.int64)
    common: dict[str, Any] = {
        "routes": Routes(ids, np.bincount(ranks, minlength=spec.world)),
        "weights": held["weights"] if "weights" in held else torch.ones(ids.shape),
        "literal": params["literal"],
    }
    if sort == "wgrad":
        x, grad = rows.table(held["act_rows"]), rows.table(held["grad_rows"])
        return WgradBatch(**common, x=x, grad=grad, unit=params.get("unit", 1.0), exact=params["exact"])
    common["grad"] = rows.table(held["output_gradient"])
    if sort == "router":
        logits, precision = rows.anywhere(held["logits"]), Precision(small_scores=params.get("small_scores", False))
        common["x"] = lambda tokens, slots: logits(tokens.device)[tokens]
        bias = held["router_bias"] if geometry.router.bias else None
        return RouterBatch(**common, geometry=geometry, bias=bias, precision=precision)
    common["x"] = rows.table(held["x"])
    if sort == "scripted":
        outputs, row_grads = rows.table(held["expert_outputs"]), rows.table(held["row_gradients"])
        order = params.get("layout", LAYOUTS[0])
        return ScriptedBatch(**common, outputs=outputs, row_grads=row_grads, exact=params["exact"], layout=order)
    wiring = None
    if units := params.get("units"):
        wiring = Wiring(_source(held, geometry, WIRED, EXPERT_WEIGHTS), units, frozenset(params.get("inexact", ())))
    experts = ExpertBatch(
        **common,
        experts=_source(held, geometry, EXPERT_WEIGHTS, EXPERT_WEIGHTS),  # in a quantised format, unread
        # A capture's BF16 weights are quantised as a checkpoint's are.
        encoding=Calibrated() if params.get("quantise") else partial(_as_stored, held),
        drift=params.get("drift", 0.0),
        biases=_source(held, geometry, BIASES, BIASES) if geometry.bias else None,
        gated=geometry.activation.gated,
        wiring=wiring,
        spoilt_tokens=np.flatnonzero(held["spoilt"].numpy() if "spoilt" in held else np.zeros(0)),
        spoilt_experts=np.array(params.get("spoilt_experts", ()), np.int64),
    )
    return experts if sort == "experts" else _block(held, spec, common, experts)


def _source(held: Held, geometry: Geometry, names: tuple[str, str], like: tuple[str, str]) -> ExpertWeights:
    def source(experts: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
        first, down = (
            held.of_experts(names[at], experts, shapes(geometry)[like[at]], torch.bfloat16, device) for at in (0, 1)
        )
        return first, down

    return source


def _as_stored(
    held: Held, values: object, geometry: Geometry, some: Ints, device: torch.device
) -> tuple[Stored, Stored]:
    stacks = {name: held.of_experts(name, some, *due, device) for name, due in stack_types(geometry).items()}
    first, down = (
        Stored(stacks[codes], stacks[scales], stacks.get(more))
        for codes, scales, more in zip(EXPERT_WEIGHTS, *_SCALES, strict=True)
    )
    return first, down


def _block(held: Held, spec: InputSpec, common: dict[str, Any], experts: ExpertBatch) -> BlockBatch:
    geometry, exact, shared = spec.geometry, spec.case.params.get("exact_branches", (False, False)), None
    tensors = {field: held[name] for name, field in _GATING.items() if name in block_shapes(geometry)}
    if width := geometry.shared_intermediate:

        def weights(some: Ints, device: torch.device) -> tuple[Tensor, Tensor]:
            first, down = (held[name].to(device).expand(len(some), -1, -1).clone() for name in _SHARED)
            return first, down

        sizes = {
            "experts": 1,
            "top_k": 1,
            "intermediate": width,
            "bias": False,
            "weight_on_input": False,
            "format": "bf16",
        }
        recipe = RouterForm("topk-sigmoid", renormalise=False)
        gating = Gating(recipe, held["shared_gate"]) if geometry.shared_gate else None
        one = ExpertBatch(**common, experts=weights, gated=experts.gated)
        shared = Branch(resized(geometry, sizes), one, gating, exact[1])
    return BlockBatch(
        **common, routed=Branch(geometry, experts, Gating(geometry.router, **tensors), exact[0]), shared=shared
    )


def run(context: RankContext) -> None:
    batch = read_in(Held([context.params["file"]]), context.spec)
    if gate := context.params.get("checked_by"):
        OWN_CHECKS[gate].run_on(context, batch)
    else:
        (run_captured if context.params.get("captured") else round_trip)(context, batch)
