"""Every gate, and the modes that it asks of a subject. No torch, so that `verify` can read it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

from epgate.subjects.declaration import DISTRIBUTED, Kind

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


@dataclass(frozen=True)
class Gate:
    name: str
    kinds: tuple[Kind, ...]
    module: str  # under epgate.gates; it has `cases(setting)` and `run(trial)`
    question: str
    routings: tuple[str, ...] | None = None  # None: every built-in routing, and a user's file
    direction: Literal["forward", "backward"] = "forward"
    needs: str | None = None  # the limit that, declared False, puts this gate out of reach
    feature: str | None = None  # only for subjects that declare this feature
    worlds: tuple[int, ...] | None = None  # runs a single-process kind across ranks, by default at these worlds
    device: str | None = None  # only for this device


_MOVERS: tuple[Kind, ...] = ("transport", "combine")
_EVEN = ("balanced",)
_REDUNDANT: tuple[Kind, ...] = ("redundant",)
_SKEWED = ("skewed",)
_SWIGLU: tuple[Kind, ...] = ("experts", "layer")
_WGRAD: tuple[Kind, ...] = ("wgrad",)

# In running order: the gates whose failures are easiest to read come first.
# fmt: off
GATES = [
    Gate("delivery", ("transport",), "delivery", "Does every row arrive once, unchanged, and come back weighted?"),
    Gate("row-order", ("combine",), "delivery", "Is the sum right in any row order, among poisoned padding?"),
    Gate("arithmetic", _MOVERS, "arithmetic", "Is it the declared program, and no neighbour of it?", _EVEN),
    Gate("gradients", _MOVERS, "gradients", "Is every gradient right, element by element?", direction="backward"),
    Gate("admission", ("combine",), "admission", "Is each breach of delivery refused?", _EVEN, feature="admission"),
    Gate("swiglu", ("transport",), "swiglu", "With real experts, does it match the unsharded layer?"),
    Gate("rerun", _MOVERS, "rerun", "Does the same input give the same bytes?", needs="deterministic"),
    Gate("payload", _MOVERS, "payload", "Does every bit pattern survive, and does NaN stay where it is?",
         ("balanced", "dropped-slots")),
    Gate("shapes", _MOVERS, "shapes", "Are wrong shapes and dtypes refused?", _EVEN),
    Gate("right-or-refused", _MOVERS, "right_or_refused", "Is unusual input either right or refused?", _EVEN),
    Gate("collective-refusal", ("transport",), "collective_refusal", "Does one rank's refusal reach its peers?", _EVEN,
         feature="collective-refusal"),
    Gate("boundaries", _MOVERS, "boundaries", "Is it right on both sides of tile and integer limits?",
         ("balanced", "hot-expert", "uneven", "dropped-slots")),
    Gate("invariance", _MOVERS, "invariance", "Do a token's bytes ignore its neighbours, position and rank?",
         ("uneven",), needs="batch_invariant"),
    Gate("world-invariance", ("transport",), "world_invariance", "Do a token's bytes ignore the world size?", _EVEN,
         needs="world_invariant"),
    Gate("sequence", _MOVERS, "sequence", "Does one instance stay right over many unlike calls?", ("uneven",)),
    Gate("reopen", _MOVERS, "reopen", "Do instances stay apart, and work after another is closed?", _EVEN),
    Gate("lifetime", ("transport",), "lifetime", "Is its buffer destroyed once, and kept if that fails?", _EVEN,
         feature="cleanup-registry"),
    Gate("microbatches", _MOVERS, "microbatches", "Are gradients right after later calls, and under recompute?",
         ("balanced", "uneven", "starved-rank"), direction="backward"),
    Gate("in-flight", ("transport",), "in_flight", "Can several dispatches wait for their combines?", ("uneven",),
         feature="in-flight"),
    Gate("large-offsets", ("combine",), "large_offsets", "Is it right past 2^31 elements?", _EVEN, device="cuda"),
    Gate("graph-replay", ("combine",), "graph_replay", "Does a CUDA graph of it follow new data and routing?", _EVEN,
         feature="cuda-graph", device="cuda"),
    Gate("scales", ("transport",), "scales", "Are FP8 data and scale bytes exact at the edges?", (*_EVEN, "uneven"),
         feature="fp8"),
    Gate("delayed-stream", ("transport",), "delayed_stream", "Is it right when a CUDA stream lags?", _EVEN,
         device="cuda"),
    Gate("forward", _SWIGLU, "experts.forward", "Is each output the weighted sum of its token's own experts?"),
    Gate("activation", _SWIGLU, "experts.activation", "Is the activation SiLU at every gate value?", _EVEN),
    Gate("arithmetic", _SWIGLU, "experts.arithmetic", "Do GEMMs sum in FP32, and slots as declared?", _EVEN),
    Gate("gradients", _SWIGLU, "experts.gradients", "Is every gradient right, element by element?",
         direction="backward"),
    Gate("main-grad", _SWIGLU, "experts.main_grad", "Is main_grad added to in FP32, and a transposed one refused?",
         _EVEN, direction="backward", feature="main-grad"),
    Gate("rerun", _SWIGLU, "experts.determinism", "Does the same input give the same bytes?", _EVEN,
         needs="deterministic"),
    Gate("payload", _SWIGLU, "experts.payload", "Does every bit count, and does NaN stay where it is?", _EVEN),
    Gate("shapes", ("experts",), "experts.shapes", "Are transposed expert weights rejected?", _EVEN),
    Gate("right-or-refused", _SWIGLU, "experts.right_or_refused", "Is unusual input either right or refused?", _EVEN),
    Gate("boundaries", _SWIGLU, "experts.boundaries", "Is it right on both sides of tile and integer limits?", _EVEN),
    Gate("invariance", _SWIGLU, "experts.invariance", "Do a token's bytes ignore its neighbours, position and rank?",
         _EVEN, needs="batch_invariant"),
    Gate("sequence", _SWIGLU, "experts.sequence", "Does one instance stay right over many unlike calls?", _EVEN),
    Gate("microbatches", _SWIGLU, "experts.microbatches", "Are gradients right after later calls, and under recompute?",
         _EVEN, direction="backward"),
    Gate("training", _SWIGLU, "experts.training", "Do loss and main_grad follow the unsharded oracle for 100 steps?",
         _EVEN, direction="backward", worlds=(8,)),
    Gate("accumulation", _WGRAD, "wgrad.accumulation", "Does each expert's slice gain exactly its own gradient?",
         direction="backward"),
    Gate("shapes", _WGRAD, "wgrad.shapes", "Is a transposed buffer refused, and left intact?", _EVEN,
         direction="backward"),
    Gate("rerun", _WGRAD, "wgrad.determinism", "Does the same input give the same bytes?", _EVEN, direction="backward",
         needs="deterministic"),
    Gate("payload", _WGRAD, "wgrad.payload", "Does every bit count, and does NaN stay where it is?", _EVEN,
         direction="backward"),
    Gate("right-or-refused", _WGRAD, "wgrad.right_or_refused", "Is unusual input either right or refused?", _EVEN,
         direction="backward"),
    Gate("boundaries", _WGRAD, "wgrad.boundaries", "Is it right on both sides of tile and integer limits?", _EVEN,
         direction="backward"),
    Gate("sequence", _WGRAD, "wgrad.sequence", "Does one instance stay right over many unlike calls?", _EVEN,
         direction="backward"),
    Gate("scale-carrier", ("experts",), "bridge.scale_carrier", "Does every E8M0 byte survive packing?", _EVEN,
         feature="scale-carrier"),
    Gate("metadata", ("experts",), "bridge.metadata", "Do native and fallback metadata equal the oracle's?",
         feature="metadata"),
    Gate("prepared-launch", ("experts",), "bridge.prepared_launch", "Does each call bind its own tensors and stream?",
         _EVEN, feature="prepared-launch"),
    Gate("router-edge", ("experts",), "bridge.router_edge", "Is the direct score gradient the carrier path's?",
         (*_EVEN, "empty-experts", "all-empty", "dropped-slots"), direction="backward", feature="router-edge"),
    Gate("plan", _REDUNDANT, "redundant.plan", "Are routes conserved, ranks balanced, and listed slots used?"),
    Gate("slots", _REDUNDANT, "redundant.slots", "Does each slot equal its source, and does compute read the slot?"),
    Gate("few-slots", _REDUNDANT, "redundant.few_slots", "Is it right with fewer slots than borrowed experts?",
         ("starved-rank",), needs="fewer_slots"),
    Gate("gradients", _REDUNDANT, "redundant.gradients", "Do replica gradients reach home once, leaving slots clear?",
         direction="backward"),
    Gate("swiglu", _REDUNDANT, "redundant.swiglu", "With real experts, does it match the unsharded layer?", _SKEWED),
    Gate("arithmetic", _REDUNDANT, "redundant.arithmetic", "Is it the declared program, and no neighbour of it?",
         _SKEWED),
    Gate("payload", _REDUNDANT, "redundant.payload", "Does every bit pattern survive, and does NaN stay where it is?",
         _SKEWED),
    Gate("shapes", _REDUNDANT, "redundant.shapes", "Are wrong shapes and dtypes refused?", _EVEN),
    Gate("weight-contract", _REDUNDANT, "redundant.weight_contract", "Are weights outside the contract refused?",
         _EVEN),
    Gate("right-or-refused", _REDUNDANT, "redundant.right_or_refused", "Is unusual input either right or refused?",
         _SKEWED),
    Gate("boundaries", _REDUNDANT, "redundant.boundaries", "Is it right on both sides of tile and integer limits?",
         _SKEWED),
    Gate("invariance", _REDUNDANT, "redundant.invariance", "Do a token's bytes ignore the plan?", ("uneven",),
         needs="batch_invariant"),
    Gate("sequence", _REDUNDANT, "redundant.sequence", "Does one instance stay right over many unlike calls?",
         ("uneven",)),
    Gate("lifetime", _REDUNDANT, "redundant.lifetime", "Is its buffer destroyed once, and kept if that fails?", _EVEN,
         needs="buffer"),
]
# fmt: on

# Each with the kinds that it is tested for. The last two make those kinds' other gates stricter.
FEATURES: dict[str, tuple[Kind, ...]] = {
    **{gate.feature: gate.kinds for gate in GATES if gate.feature},
    "canonical-gradients": _MOVERS,
    "cleanup-registry": ("transport", "redundant"),
}


@dataclass(frozen=True)
class Mode:
    """One gate under one routing."""

    gate: Gate
    routing: str
    on_ranks: bool  # False: one process, recorded as world 1 whatever worlds were asked for
    barred_by: str | None  # the declared limit that it lies past

    @property
    def default_worlds(self) -> tuple[int, ...]:
        return (self.gate.worlds or DEFAULT_WORLDS) if self.on_ranks else (1,)


def modes(
    kind: str, limits: Mapping[str, object], features: Collection[str], device: str, files: Collection[str] = ()
) -> list[Mode]:
    """All that a subject of this kind can be asked: the built-in routings, then the named routing files."""
    found = []
    for gate in GATES:
        if kind not in gate.kinds or gate.device not in (None, device) or gate.feature not in (None, *features):
            continue
        for routing in gate.routings or (*ROUTINGS, *files):
            needs = [
                gate.needs,
                "backward" if gate.direction == "backward" else None,
                "inactive_slots" if routing == "dropped-slots" else None,
            ]
            barred_by = next((need for need in needs if need and limits.get(need) is False), None)
            found.append(Mode(gate, routing, kind in DISTRIBUTED or gate.worlds is not None, barred_by))
    return found
