"""Is it right where an offset passes 2^31 and 2^32, in elements and in bytes, and a 32-bit one wraps round?

A tensor past 2^32 elements passes all four limits. With gradients a case stops past 2^31 elements, which is 2^32
bytes, unless few slots are active: so it fits one GPU of 80 GB. Where memory runs out, nothing is measured.

Where a subject takes too few tokens, a case gets wider rows, then more slots, then more ranks that send. One that still
stays below 2^31 bytes is left out.
"""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from epgate.gates.core.case import Case, CaseBuilder, InputSpec
from epgate.gates.core.check import NotMeasured
from epgate.gates.core.context import RankContext, SubjectError
from epgate.gates.core.driver import Sizes, batch_of, driver_of, run_case
from epgate.gates.core.host_memory import free_host_memory
from epgate.gates.core.memory import is_out_of_memory
from epgate.gates.core.reach import FIRST_WRAP, MOST_SLOTS, WIDEST, senders_kept, widest
from epgate.gates.inputs.batch import Batch
from epgate.gates.inputs.routing import covering_routes, routes_for
from epgate.gates.inputs.sizes import fitted
from epgate.subjects.declaration import Capacity
from epgate.subjects.protocols import ceil_div, round_up

WIDE = 4096  # wide rows are fewer, which spares a subject that keeps a table of them
NARROW = 16
# An output that sums more channels or slots than these may round by more than a wrong row would move it.
CHANNELS_A_COLUMN, WEIGHTED_SLOTS = 16, 2
SPARE_TOKENS = 67  # past the limit
ACTIVE_EVERY = 257  # tokens, where most slots are inactive
LOCAL_EXPERTS = 257


class _Sending(NamedTuple):
    """A case's parameters, when the first rank sends all the tokens that it may."""

    largest: int  # the elements of the large tensor, on the rank that has most
    others: int  # the tokens on each other rank
    spread: bool  # they go to every rank, and not to one


def cases(builder: CaseBuilder) -> Iterator[Case]:
    driver, world, limits = driver_of(builder.declared.kind), builder.world, builder.declared.limits
    roles, trains = set(driver.arguments.values()), limits.backward and bool(driver.differentiable)
    halves = 2 if "stack" in roles and builder.geometry.activation.gated else 1

    if "ids" in roles and limits.inactive_slots:
        yield from _routed(builder, "slots x width {}", 32, 32, sparse=True, wants=True)
    if roles & {"stack", "accumulator"}:
        sizes = fitted(builder, WIDE, 1, min(LOCAL_EXPERTS * world, limits.max_experts or 2**31), 2, 1)
        rows_each = ceil_div(2**32, max(sizes["experts"] // world - 1, 1) * sizes["hidden"])
        sizes["intermediate"] = round_up(ceil_div(rows_each, halves), np.lcm(128, limits.intermediate_multiple).item())
        sizes["max_tokens"] = builder.tokens(ceil_div(sizes["experts"], world * sizes["top_k"]))
        largest = sizes["experts"] // world * halves * sizes["intermediate"] * sizes["hidden"]
        yield builder.case("weights past 2^32 elements", sizes=sizes, largest=largest, covering=True, wants=True)
    if builder.declared.kind == "combine" and limits.max_tokens:  # which does not bound the buffer of rows
        sizes = fitted(builder, WIDE, builder.geometry.intermediate, 16, 8, SPARE_TOKENS)
        for power in (31, 32):
            label, room = f"few rows among 2^{power} elements", ceil_div(2**power, sizes["hidden"])
            yield builder.case(label, sizes=sizes, largest=2**power, room=room, wants=power == 31)
    yield from _routed(builder, "rows {}", 32, 8)
    if trains:
        yield from _routed(builder, "rows {}, backward", 31, 8, wants=True)
    if driver.has_experts:  # the gate and up values are twice as many
        yield from _routed(builder, "activations {}", 32, 8, activations=halves, few_weights=True)


def _routed(
    builder: CaseBuilder, label: str, power: int, slots: int, activations: int = 0, **params: Any
) -> Iterator[Case]:
    """The case, if any, whose rows have 2^`power` elements; or whose `activations` for each channel of them do."""
    sizes, enough = _grown(builder, 2**power, slots, activations)
    width = _width(sizes, activations)
    if enough or builder.world == 1 or params.get("sparse"):
        sending = _from_one_rank(builder, sizes, width)
    else:
        sending = _from_several_ranks(builder, sizes, width, 2**power)
    if sending.largest > FIRST_WRAP:
        reach = f"past 2^{power} elements" if sending.largest > 2**power else "as large as the declared limits allow"
        yield builder.case(label.format(reach), sizes=sizes, **sending._asdict(), **params)


def _width(sizes: Sizes, activations: int) -> int:
    """The elements that each route adds to the large tensor."""
    return activations * sizes["intermediate"] or sizes["hidden"]


def _with_room_to_drop(elements: int, capacity: Capacity | None) -> int:
    """How many must be sent so that these are kept."""
    return int(elements * (1.02 / min(capacity.factor or 1, 1))) if capacity else elements


def _grown(builder: CaseBuilder, elements: int, slots: int, activations: int) -> tuple[Sizes, bool]:
    """Rows are widened, and then slots added, until one rank may send enough tokens. Also gives whether it may."""
    limits = builder.declared.limits
    inner = NARROW if driver_of(builder.declared.kind).has_experts else builder.geometry.intermediate
    most, sent = WIDEST if activations else widest(limits), _with_room_to_drop(elements, limits.capacity)
    experts = builder.geometry.experts if limits.capacity else 0  # a fixed capacity is filled at the run's own number
    for top_k, wide in ((slots, WIDE), (slots, most), (MOST_SLOTS, most)):
        widths = (wide // CHANNELS_A_COLUMN, wide) if activations else (wide, inner)
        sizes = fitted(builder, *widths, max(top_k * max(builder.world, 2), experts), top_k, 1)
        wanted = ceil_div(sent, sizes["top_k"] * _width(sizes, activations)) + SPARE_TOKENS
        sizes["max_tokens"] = builder.tokens(wanted)
        if sizes["max_tokens"] == wanted:
            return sizes, True
    return sizes, False


def _from_one_rank(builder: CaseBuilder, sizes: Sizes, width: int) -> _Sending:
    """Where one rank cannot send and another receive them all, every rank does both."""
    limits, tokens = builder.declared.limits, sizes["max_tokens"]
    spread = bool(limits.capacity) or not limits.unequal_tokens
    return _Sending(tokens * sizes["top_k"] * width, tokens if spread else 1, spread)


def _from_several_ranks(builder: CaseBuilder, sizes: Sizes, width: int, elements: int) -> _Sending:
    """Under a limit on tokens the other ranks make up the rest, all for one receiver."""
    alone, tokens, world = _from_one_rank(builder, sizes, width), sizes["max_tokens"], builder.world
    each = min(sizes["top_k"], sizes["experts"] // world) * width  # of a token, on the rank that receives most
    lacking = ceil_div(elements, each) + SPARE_TOKENS - tokens
    others = max(alone.others, min(tokens, ceil_div(lacking, world - 1)))
    received = min(tokens + (world - 1) * others, int(tokens * senders_kept(builder.declared.limits, world)))
    return _Sending(max(alone.largest, received * each), others, spread=False)


def _batch(spec: InputSpec) -> Batch:
    """On ranks, the first sends all the tokens that it may, the others make up the rest, and the last receives them."""
    if spec.case.params.get("covering"):
        return batch_of(spec, routes=covering_routes(spec))
    counts = np.full(spec.world, spec.case.params.get("others", 1), np.int64)
    counts[0] = spec.geometry.max_tokens
    hot = spec.world > 1 and not spec.case.params.get("spread")
    routes = routes_for(spec.routed("hot-expert" if hot else "balanced"), counts)
    if spec.case.params.get("sparse"):
        tokens = np.arange(len(routes.ids)) % (counts[0] if counts[-1] == counts[0] else len(routes.ids))
        routes.ids[(tokens % ACTIVE_EVERY > 0) & (tokens < counts[0] - SPARE_TOKENS // 2)] = -1
    batch = batch_of(spec, routes=routes)
    if spec.case.params.get("few_weights"):
        count, slots = batch.weights.shape
        batch.weights[(torch.arange(count)[:, None] + torch.arange(slots)) % slots >= WEIGHTED_SLOTS] = 0
    return batch


@contextmanager
def _within_free_memory(context: RankContext) -> Iterator[None]:
    """Have an allocation fail on the CPU as it does on a GPU, before the kernel would kill the process."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if context.device.type == "cpu":
        heavy_ranks = (
            context.world if context.params.get("covering") or context.params.get("spread") else min(context.world, 2)
        )
        most = psutil.Process().memory_info().data + int(0.9 * free_host_memory()) // heavy_ranks
        if before[0] == resource.RLIM_INFINITY or most < before[0]:
            resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def run(context: RankContext) -> None:
    try:
        with _within_free_memory(context):
            run_case(context, _batch(context.spec))
    except Exception as error:
        if not is_out_of_memory(error.cause if isinstance(error, SubjectError) else error):
            raise
        raise NotMeasured(f"there is too little free memory on {context.device} for {context.case.label}") from None
    dropped = ", less the routes past its capacity" if context.declared.limits.capacity else ""
    context.notes.add(f"{context.case.label}: the offsets reached {context.params['largest']:,} elements{dropped}")
