"""Every gate, and the modes that it asks of a subject. No torch, so that `verify` can read it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, cast, get_args

from epgate.gates.core.reach import subgroup_size, why_moot
from epgate.subjects.declaration import (
    BIAS,
    DISTRIBUTED,
    EXPERT_SCALE,
    FORMED,
    LOGIT_BIAS,
    QUANTISED,
    ROUTERS,
    TOKEN_ROWS,
    WEIGHT_ON_INPUT,
    Kind,
    Limits,
)

DEFAULT_WORLDS = (8, 16)
ROUTINGS = {
    "balanced": "K distinct experts a token, drawn evenly",
    "skewed": "a few experts and one rank take most of the load",
    "hot-expert": "all tokens go to the same K experts",
    "empty-experts": "most experts get nothing",
    "starved-rank": "a rank receives nothing",
    "idle-rank": "a rank sends nothing",
    "all-empty": "no rank has a token",
    "uneven": "every rank has another number of tokens",
    "dropped-slots": "some slots, some tokens and one whole rank are inactive",
}
# The routings that a limit, declared False, puts out of reach.
ROUTING_NEEDS = {"dropped-slots": "inactive_slots", "idle-rank": "unequal_tokens", "uneven": "unequal_tokens"}


@dataclass(frozen=True)
class Gate:
    name: str
    kinds: tuple[Kind, ...]
    module: str  # under epgate.gates; it has `cases(builder)` and `run(context)`
    question: str
    routings: tuple[str, ...] | None = None  # None: every built-in routing, and a user's file
    direction: Literal["forward", "backward"] = "forward"
    needs: str | None = None  # the limit that, declared False, puts this gate out of reach
    without: str | None = None  # only for subjects that declare this limit False
    feature: str | None = None  # only for subjects that declare this feature
    worlds: tuple[int, ...] | None = None  # runs a single-process kind across ranks, by default at these worlds
    device: str | None = None  # only for this device
    opt_in_on_cpu: bool = False  # it takes tens of gigabytes, so on the CPU it runs only when it is named


# The package that holds each kind's `driver` module.
DRIVERS = {
    "transport": "transport",
    "combine": "combine",
    "experts": "experts",
    "layer": "experts",
    "wgrad": "wgrad",
    "redundant": "redundant",
    "router": "router",
    "block": "block",
}

_TRANSPORT: tuple[Kind, ...] = ("transport",)
_COMBINE: tuple[Kind, ...] = ("combine",)
_SUMS: tuple[Kind, ...] = ("transport", "combine")
_EXPERTS: tuple[Kind, ...] = ("experts", "layer")
_WGRAD: tuple[Kind, ...] = ("wgrad",)
_REDUNDANT: tuple[Kind, ...] = ("redundant",)
_ROUTER: tuple[Kind, ...] = ("router",)
_BLOCK: tuple[Kind, ...] = ("block",)
_EVEN, _SKEWED, _UNEVEN = ("balanced",), ("skewed",), ("uneven",)
_Routings = tuple[str, ...] | None


def _common(name: str, question: str, routings: Mapping[tuple[Kind, ...], _Routings], **more: Any) -> list[Gate]:
    """A gate under `common`, with a line for each set of kinds that has routings of its own."""
    module, direction = f"common.{name.replace('-', '_')}", more.pop("direction", "forward")
    return [
        Gate(name, kinds, module, question, names, "backward" if kinds == _WGRAD else direction, **more)
        for kinds, names in routings.items()
    ]


# In running order: the gates whose failures are easiest to read come first.
# fmt: off
GATES = [
    Gate("delivery", _TRANSPORT, "transport.delivery",
         "Does every row arrive once, unchanged, and come back weighted?"),
    Gate("row-order", _COMBINE, "combine.row_order", "Is the sum right in any row order, among poisoned padding?"),
    Gate("forward", _EXPERTS, "experts.forward", "Is each output the weighted sum of its token's own experts?"),
    Gate("choice", _ROUTER, "router.choice", "Is each choice a valid top-k, with the right weights?",
         (*_EVEN, "all-empty")),
    Gate("choice", _BLOCK, "block.choice", "Does each token reach its own experts, with its own weights?", _EVEN),
    Gate("forward", _BLOCK, "block.forward", "Is each output the scaled sum of its experts, plus the shared one?",
         (*_EVEN, "hot-expert", "all-empty")),
    Gate("accumulation", _WGRAD, "wgrad.accumulation", "Does each expert's slice gain exactly its own gradient?",
         direction="backward"),
    Gate("plan", _REDUNDANT, "redundant.plan", "Are routes conserved, ranks balanced, and listed slots used?"),
    Gate("slots", _REDUNDANT, "redundant.slots", "Does each slot equal its source, and does compute read the slot?"),
    Gate("few-slots", _REDUNDANT, "redundant.few_slots", "Is it right with fewer slots than borrowed experts?",
         ("starved-rank",), needs="fewer_slots"),
    Gate("capacity", ("transport", "layer"), "transport.capacity",
         "Are just the routes past its capacity dropped, and counted?", ("hot-expert",), without="dropless"),
    Gate("activation", _EXPERTS, "experts.activation", "Is the activation its formula at every value?", _EVEN),
    Gate("codes", (*_EXPERTS, "block"), "quantised.codes", "Is every code read rightly, and with its own scale?",
         _EVEN, feature=QUANTISED),
    Gate("promotion", (*_EXPERTS, "block"), "quantised.promotion", "Do sums reach FP32 as often as declared?", _EVEN,
         needs="promotion_interval", feature=QUANTISED),
    Gate("arithmetic", _SUMS, "combine.arithmetic", "Is it the declared program, and no neighbour of it?", _EVEN),
    Gate("arithmetic", _REDUNDANT, "combine.arithmetic", "Is it the declared program, and no neighbour of it?",
         _SKEWED),
    Gate("arithmetic", _EXPERTS, "experts.arithmetic", "Do GEMMs sum in FP32, and slots as declared?", _EVEN),
    Gate("gradients", _SUMS, "combine.gradients", "Is every gradient right, element by element?", direction="backward"),
    Gate("gradients", _EXPERTS, "experts.gradients", "Is every gradient right, element by element?",
         direction="backward"),
    Gate("gradients", _REDUNDANT, "redundant.gradients", "Do replica gradients reach home once, leaving slots clear?",
         direction="backward"),
    Gate("gradients", _ROUTER, "router.gradients", "Is every gradient right, element by element?", _EVEN,
         direction="backward"),
    Gate("gradients", _BLOCK, "block.gradients", "Is every gradient right, element by element?",
         (*_EVEN, "hot-expert"), direction="backward"),
    Gate("main-grad", _EXPERTS, "experts.main_grad", "Is main_grad added to in FP32, and a transposed one refused?",
         _EVEN, direction="backward", feature="main-grad"),
    Gate("shard", ("experts",), "experts.shard", "Does a shard compute its own routes, and no foreign one?", _EVEN,
         feature="expert-map"),
    Gate("overwrite", _WGRAD, "wgrad.overwrite", "Does overwriting leave the gradient alone, and idle experts zero?",
         direction="backward", feature="overwrite"),
    Gate("admission", _COMBINE, "combine.delivery_check", "Is each breach of delivery refused?", _EVEN,
         feature="admission"),
    Gate("swiglu", _TRANSPORT, "transport.swiglu", "With real experts, does it match the unsharded layer?"),
    Gate("swiglu", _REDUNDANT, "redundant.swiglu", "With real experts, does it match the unsharded layer?", _SKEWED),

    *_common("rerun", "Does the same input give the same bytes?",
             {_SUMS: None, (*_EXPERTS, "redundant"): _EVEN, _WGRAD: _EVEN, ROUTERS: _EVEN}, needs="deterministic"),
    *_common("payload", "Does every bit count, and does NaN stay where it is?",
             {_SUMS: ("balanced", "dropped-slots"), _EXPERTS: _EVEN, _WGRAD: _EVEN, _REDUNDANT: _SKEWED,
              ROUTERS: _EVEN}),
    *_common("shapes", "Are wrong shapes and dtypes refused?",
             {(*_SUMS, *_EXPERTS, "redundant", *ROUTERS): _EVEN, _WGRAD: _EVEN}),
    Gate("weight-contract", _REDUNDANT, "redundant.weight_contract", "Are weights outside the contract refused?",
         _EVEN),
    *_common("right-or-refused", "Is unusual input either right or refused?",
             {(*_SUMS, *_EXPERTS, *ROUTERS): _EVEN, _WGRAD: _EVEN, _REDUNDANT: _SKEWED}),
    Gate("collective-refusal", _TRANSPORT, "transport.collective_refusal", "Does one rank's refusal reach its peers?",
         _EVEN, feature="collective-refusal"),
    *_common("boundaries", "Is it right on both sides of tile and integer limits?",
             {_SUMS: ("balanced", "hot-expert", "uneven", "dropped-slots"), _EXPERTS: _EVEN, _WGRAD: _EVEN,
              _REDUNDANT: _SKEWED, ROUTERS: _EVEN}),
    *_common("invariance", "Do a token's bytes ignore its neighbours, position and rank?",
             {(*_SUMS, "redundant"): _UNEVEN, _EXPERTS: _EVEN, ROUTERS: _EVEN}, needs="batch_invariant"),
    Gate("world-invariance", _TRANSPORT, "transport.world_invariance", "Do a token's bytes ignore the world size?",
         _EVEN, needs="world_invariant"),
    *_common("sequence", "Does one instance stay right over many unlike calls?",
             {(*_SUMS, "redundant"): _UNEVEN, _EXPERTS: _EVEN, _WGRAD: _EVEN, ROUTERS: _EVEN}),
    *_common("reopen", "Do instances stay apart, and work after another is closed?",
             {(*_SUMS, *_EXPERTS, "redundant", *ROUTERS): _EVEN, _WGRAD: _EVEN}),
    *_common("lifetime", "Is its buffer destroyed once, and kept if that fails?", {_TRANSPORT: _EVEN},
             feature="cleanup-registry"),
    *_common("lifetime", "Is its buffer destroyed once, and kept if that fails?", {_REDUNDANT: _EVEN}, needs="buffer"),
    *_common("microbatches", "Are gradients right after later calls, and under recompute?",
             {_SUMS: ("balanced", "uneven", "starved-rank"), (*_EXPERTS, "redundant", *ROUTERS): _EVEN},
             direction="backward"),
    *_common("subgroups", "Does it keep to its group, while other groups are at work?", {DISTRIBUTED: _EVEN},
             needs="subgroups"),
    *_common("graph-replay", "Does a CUDA graph of it follow new data and routing?",
             {("combine", *_EXPERTS, *ROUTERS): _EVEN}, feature="cuda-graph", device="cuda"),

    Gate("in-flight", _TRANSPORT, "transport.in_flight", "Can several dispatches wait for their combines?", _UNEVEN,
         feature="in-flight"),
    Gate("scales", _TRANSPORT, "transport.scales", "Are FP8 data and scale bytes exact at the edges?",
         (*_EVEN, *_UNEVEN), feature="fp8"),
    Gate("delayed-stream", _TRANSPORT, "transport.delayed_stream", "Is it right when a CUDA stream lags?", _EVEN,
         device="cuda"),
    Gate("training", _EXPERTS, "experts.training", "Do loss and main_grad follow the unsharded oracle for 100 steps?",
         _EVEN, direction="backward", worlds=(8,)),
    Gate("scale-carrier", ("experts",), "bridge.scale_carrier", "Does every E8M0 byte survive packing?", _EVEN,
         feature="scale-carrier"),
    Gate("metadata", ("experts",), "bridge.metadata", "Do native and fallback metadata equal the oracle's?",
         feature="metadata"),
    Gate("prepared-launch", ("experts",), "bridge.prepared_launch", "Does each call bind its own tensors and stream?",
         _EVEN, feature="prepared-launch"),
    Gate("router-edge", ("experts",), "bridge.router_edge", "Is the direct score gradient the carrier path's?",
         (*_EVEN, "empty-experts", "all-empty", "dropped-slots"), direction="backward", feature="router-edge"),
    *_common("large-offsets", "Is it right past offsets of 2^31 and 2^32?",
             {(*_SUMS, *_EXPERTS): _EVEN, _WGRAD: _EVEN}, opt_in_on_cpu=True),
]
# fmt: on

# Each with the kinds that it is tested for. Those that no gate needs change those kinds' other gates.
FEATURES: dict[str, tuple[Kind, ...]] = {
    **{gate.feature: gate.kinds for gate in GATES if gate.feature},
    **dict.fromkeys((BIAS, WEIGHT_ON_INPUT), tuple(kind for kind in get_args(Kind) if kind in FORMED)),
    "canonical-gradients": _SUMS,
    TOKEN_ROWS: _TRANSPORT,
    LOGIT_BIAS: _BLOCK,
    EXPERT_SCALE: _BLOCK,
    "cleanup-registry": ("transport", "redundant"),
}


def gate_of(name: str, kind: str) -> Gate:
    return next(gate for gate in GATES if gate.name == name and kind in gate.kinds)


@dataclass(frozen=True)
class Mode:
    """One gate under one routing."""

    gate: Gate
    routing: str
    on_ranks: bool  # False: one process, recorded as world 1 whatever worlds were asked for
    barred_by: str | None  # the declared limit that it lies past
    not_at: tuple[int, ...] = ()  # the worlds at which there is no such question
    moot: Callable[[int], str | None] = field(default=lambda world: None, compare=False)  # why a world shows nothing

    @property
    def default_worlds(self) -> tuple[int, ...]:
        return (self.gate.worlds or DEFAULT_WORLDS) if self.on_ranks else (1,)


def modes(
    kind: str,
    limits: Mapping[str, object],
    features: Collection[str],
    device: str,
    files: Collection[str] = (),
    named: Collection[str] | None = None,
) -> list[Mode]:
    """All that a subject of this kind is asked: the built-in routings, then the routing files.

    `named` are the gates that were asked for by name.
    """
    found, worlds = [], cast(Collection[int] | None, limits.get("worlds"))
    whole = tuple(world for world in worlds or (1,) if subgroup_size(world, worlds) is None)  # cannot be split
    sizes = _size_limits(limits)
    for gate in GATES:
        if kind not in gate.kinds or gate.device not in (None, device) or gate.feature not in (None, *features):
            continue
        if gate.without and limits.get(gate.without) is not False:
            continue
        if gate.opt_in_on_cpu and device == "cpu" and gate.name not in (named or ()):
            continue
        not_at = whole if gate.name == "subgroups" else ()
        on_ranks, moot = kind in DISTRIBUTED or gate.worlds is not None, partial(why_moot, gate.name, kind, sizes)
        routings = gate.routings or (*ROUTINGS, *files)
        if routings == _UNEVEN and limits.get("unequal_tokens") is False:  # its question still stands
            routings = (*_EVEN, *_UNEVEN)
        for routing in routings:
            needs = [
                gate.needs,
                "backward" if gate.direction == "backward" else None,
                ROUTING_NEEDS.get(routing),
            ]
            barred_by = next((need for need in needs if need and limits.get(need) is False), None)
            found.append(Mode(gate, routing, on_ranks, barred_by, not_at, moot))
    return found


def _size_limits(limits: Mapping[str, object]) -> Limits:
    """A receipt may hold limits that this version cannot read. It is then required to pass every gate."""
    try:
        return Limits.model_validate(limits)
    except ValueError:
        return Limits()
