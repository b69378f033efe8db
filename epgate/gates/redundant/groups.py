"""What a dispatch returned, held against the contract of a plan."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.call import Call
from epgate.gates.core.check import axes
from epgate.gates.core.chunks import Ints, chunks, rows_a_chunk
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.core.snapshot import fingerprints
from epgate.gates.inputs.routing import Routes
from epgate.gates.inputs.rows import rows_at
from epgate.gates.redundant.collectives import total


@dataclass(frozen=True)
class Groups:
    """One rank's rows. Each array has an entry for every row before the last offset."""

    group: Ints
    token: Ints  # -1 on padding
    slot: Ints  # the top-k column
    slots_used: int  # over all ranks
    without_slot: int  # borrowed experts that kept their global row, over all ranks
    busiest: int  # the most routes to one rank's own experts


def audit(call: Call[Any], rows: Tensor, ends: Ints, to_copy: Ints) -> Groups:
    """Routes conserved, ranks balanced, segments within capacity, and slots listed exactly if used. Collective.

    ends: `cu_seqlens`. to_copy: this rank's `experts_to_copy`.
    """
    context, routes, check, geometry = call.context, call.batch.routes, call.check, call.geometry
    experts, sizes = geometry.experts, np.diff(ends, prepend=0)
    sound = [
        check.that("dispatch", bool(sizes.min() >= 0), f"cu_seqlens falls at group {sizes.argmin()}"),
        check.that("dispatch", ends[-1] <= len(rows), f"cu_seqlens ends at {ends[-1]}, past the {len(rows)} rows"),
        check.that(
            "dispatch",
            all(-1 <= expert < experts for expert in to_copy),
            f"experts_to_copy is {to_copy.tolist()}, required -1 or 0 to {experts - 1}",
        ),
    ]
    if not all(sound):
        raise Abandoned
    group = np.repeat(np.arange(len(ends)), sizes)
    expert = np.concatenate([np.arange(experts), to_copy])[group]
    token, slot, arrivals, due = _match(call, rows.detach()[: ends[-1]], expert)
    filled = np.bincount(group[token >= 0], minlength=len(ends))
    # A short batch may be topped up with zero rows, and those may be all that a slot serves.
    is_full = (routes.counts == geometry.max_tokens).all()
    without_slot = _check_slots(context, to_copy, sizes, filled if is_full else sizes)
    most = geometry.max_tokens * geometry.top_k
    check.that(
        "dispatch",
        filled.sum() <= most,
        f"the plan is unbalanced: this rank computes {filled.sum()} routes, and its share is max_tokens x K = {most}",
    )
    summed = total(context, np.concatenate([arrivals, [(filled[experts:] > 0).sum(), without_slot]]))
    _check_conserved(context, routes, summed[:-2], due)
    busiest = routes.rows_by_expert(experts).reshape(context.world, -1).sum(axis=1).max()
    return Groups(group, token, slot, int(summed[-2]), int(summed[-1]), int(busiest))


def _match(call: Call[Any], rows: Tensor, expert: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Each row's token and slot, then how often each route arrived here and is due anywhere, both [G·K].

    Routes that cannot be told apart, with the same bytes and the same expert, all count as the first of them.
    """
    context, routes, top_k, experts = call.context, call.batch.routes, call.geometry.top_k, call.geometry.experts
    token, alike, occupied = _identify(call, rows)
    active = np.flatnonzero(routes.ids.ravel() >= 0)
    keys, leader, repeats = np.unique(
        alike[active // top_k] * experts + routes.ids.ravel()[active], return_index=True, return_counts=True
    )
    due = np.zeros(routes.ids.size, np.int64)
    due[active[leader]] = repeats
    wanted = np.where((token >= 0) & (expert >= 0), token * experts + expert, -2)
    at = keys.searchsorted(wanted)
    known = np.append(keys, -1)[at] == wanted
    if len(strays := occupied[~known[occupied]]):
        row = strays[0]
        problem = (
            "is neither a token's bytes nor zero padding"
            if token[row] < 0
            else f"is {routes.name(token[row])}, whose experts are {routes.ids[token[row]].tolist()}"
        )
        context.check.fail(
            "dispatch", f"row {row}, in a group of expert {expert[row]}, {problem}; {len(strays)} such rows"
        )
    route = np.append(active[leader], -1)[np.where(known, at, -1)]
    return route // top_k, route % top_k, np.bincount(route[known], minlength=len(due)), due


def _identify(call: Call[Any], rows: Tensor) -> tuple[Ints, Ints, Ints]:
    """The first token that has each row's bytes, or -1; the same for each token; and the rows that are not zero."""
    everyone, x, device = np.arange(len(call.batch.weights)), call.batch.x, call.device
    parts = chunks(len(everyone), rows_a_chunk(call.geometry.hidden, device))
    keys = np.concatenate([everyone[:0], *(fingerprints(rows_at(x, everyone[p], device)).cpu().numpy() for p in parts)])
    distinct, first, repeat = np.unique(keys, return_index=True, return_inverse=True)
    found = fingerprints(rows).cpu().numpy()
    at = distinct.searchsorted(found)
    token = np.where((found != 0) & (np.append(distinct, 0)[at] == found), np.append(first, -1)[at], -1)

    def expect(some: Ints, device: torch.device) -> Tensor:
        padding = torch.from_numpy(token[some] < 0).to(device)[:, None]
        return rows_at(x, token[some].clip(0), device).masked_fill(padding, 0.0)

    known = np.flatnonzero((token >= 0) | (found == 0) & bool(len(everyone)))
    call.check.rows("dispatch", "a received row", rows, expect, axes("row", "column"), among=known)
    return token, first[repeat], np.flatnonzero(found)


def _check_slots(context: RankContext, to_copy: Ints, sizes: Ints, filled: Ints) -> int:
    """Returns how many borrowed experts have no slot."""
    check, experts = context.check, context.geometry.experts
    for slot, expert in enumerate(to_copy.tolist()):
        if expert < 0:
            check.that(
                "dispatch", not sizes[experts + slot], f"slot {slot} has rows, but experts_to_copy lists no expert"
            )
            continue
        listed = f"slot {slot} lists expert {expert}"
        check.that("dispatch", filled[experts + slot] > 0, f"{listed}, but its group is empty")
        check.that("dispatch", not sizes[expert], f"{listed}, whose own group must then be empty")
        check.that("dispatch", expert not in to_copy[:slot], f"{listed}, as an earlier slot does")
    busy = np.flatnonzero(sizes[:experts])
    foreign = busy[busy // (experts // context.world) != context.rank]
    check.that(
        "dispatch",
        not len(foreign) or -1 not in to_copy,
        f"the borrowed experts {foreign.tolist()} keep their global rows although a slot is free",
    )
    return len(foreign)


def _check_conserved(context: RankContext, routes: Routes, arrived: Ints, due: Ints) -> None:
    context.check.count("property", len(due))
    if len(wrong := np.flatnonzero(arrived != due)):
        token, slot = divmod(int(wrong[0]), context.geometry.top_k)
        times, required = arrived[wrong[0]], due[wrong[0]]
        context.check.fail(
            "dispatch",
            f"the route of {routes.name(token)} to expert {routes.ids[token, slot]} was "
            f"{'lost' if times < required else 'duplicated'}: over all ranks it arrived {times} times, "
            f"required {required}; {len(wrong)} routes differ",
        )
