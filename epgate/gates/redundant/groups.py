"""What a dispatch returned, held against the contract of a plan."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from epgate.gates.core.check import raw
from epgate.gates.core.context import Abandoned, RankContext
from epgate.gates.redundant.together import total
from epgate.gates.routing import Ints, Routes


@dataclass(frozen=True)
class Groups:
    """One rank's rows. Each array has an entry for every row before the last offset."""

    group: Ints
    token: Ints  # -1 on padding
    slot: Ints  # the top-k column
    slots_used: int  # over all ranks
    without_slot: int  # borrowed experts that kept their global row, over all ranks


def audit(trial: RankContext, routes: Routes, x: Tensor, rows: Tensor, ends: Ints, to_copy: Ints) -> Groups:
    """Routes conserved, ranks balanced, segments within capacity, and slots listed exactly if used. Collective.

    x: the whole world's tokens. ends: `cu_seqlens`. to_copy: this rank's `experts_to_copy`.
    """
    check, geometry = trial.check, trial.geometry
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
    token, slot, arrivals, due = _match(trial, routes, x, rows[: ends[-1]], expert)
    filled = np.bincount(group[token >= 0], minlength=len(ends))
    # A short batch may be topped up with zero rows, and those may be all that a slot serves.
    is_full = (routes.counts == geometry.max_tokens).all()
    without_slot = _check_slots(trial, to_copy, sizes, filled if is_full else sizes)
    most = geometry.max_tokens * geometry.top_k
    check.that(
        "dispatch",
        filled.sum() <= most,
        f"the plan is unbalanced: this rank computes {filled.sum()} routes, and its share is max_tokens x K = {most}",
    )
    summed = total(trial, np.concatenate([arrivals, [(filled[experts:] > 0).sum(), without_slot]]))
    _check_conserved(trial, routes, summed[:-2], due)
    return Groups(group, token, slot, int(summed[-2]), int(summed[-1]))


def _match(trial: RankContext, routes: Routes, x: Tensor, rows: Tensor, expert: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """Each row's token and slot, then how often each route arrived here and is due anywhere, both [G·K].

    Routes that cannot be told apart, with the same bytes and the same expert, all count as the first of them.
    """
    top_k, experts = trial.geometry.top_k, trial.geometry.experts
    first: dict[bytes, int] = {}
    alike = np.array([first.setdefault(row.tobytes(), at) for at, row in enumerate(raw(x).numpy())], np.int64)
    bits = raw(rows).contiguous().numpy()
    occupied = np.flatnonzero(bits.any(axis=1))
    token = np.full(len(bits), -1)
    token[occupied] = [first.get(bits[at].tobytes(), -1) for at in occupied]
    trial.check.count("bits", bits.size)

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
        trial.check.fail(
            "dispatch", f"row {row}, in a group of expert {expert[row]}, {problem}; {len(strays)} such rows"
        )
    route = np.append(active[leader], -1)[np.where(known, at, -1)]
    return route // top_k, route % top_k, np.bincount(route[known], minlength=len(due)), due


def _check_slots(trial: RankContext, to_copy: Ints, sizes: Ints, filled: Ints) -> int:
    """Returns how many borrowed experts have no slot."""
    check, experts = trial.check, trial.geometry.experts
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
    foreign = busy[busy // (experts // trial.world) != trial.rank]
    check.that(
        "dispatch",
        not len(foreign) or -1 not in to_copy,
        f"the borrowed experts {foreign.tolist()} keep their global rows although a slot is free",
    )
    return len(foreign)


def _check_conserved(trial: RankContext, routes: Routes, arrived: Ints, due: Ints) -> None:
    trial.check.count("property", len(due))
    if len(wrong := np.flatnonzero(arrived != due)):
        token, slot = divmod(int(wrong[0]), trial.geometry.top_k)
        times, required = arrived[wrong[0]], due[wrong[0]]
        trial.check.fail(
            "dispatch",
            f"the route of {routes.name(token)} to expert {routes.ids[token, slot]} was "
            f"{'lost' if times < required else 'duplicated'}: over all ranks it arrived {times} times, "
            f"required {required}; {len(wrong)} routes differ",
        )
