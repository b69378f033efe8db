"""Delivery admission: the proof, before a combine, that the rows which came back are the rows that were sent."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from epgate.subjects.kernels import combine_cpu
from epgate.subjects.kernels.arguments import require

# The columns of `labels`.
SOURCE, TOKEN, SLOT, EXPERT = range(4)
PADDING = -1


class DeliveryError(ValueError):
    """A breach of delivery. The message starts with its kind: coverage, injectivity, labels, padding or accounting."""


def admit_delivery(
    labels: Tensor, slot_to_row: Tensor, expert_ids: Tensor, rank: int, sent: Tensor, received: Tensor
) -> None:
    """Raise `DeliveryError` unless the active slots and the real rows match one to one. No communication.

    labels: int32 [N,4], the (source rank, token, slot, expert) that travelled with each returned row. Source rank -1
        marks padding, whose other fields mean nothing.
    slot_to_row, expert_ids: int64 [T,K], both -1 on an inactive slot.
    sent, received: int64 [R], the rows that this rank sent to each peer, and that each peer says it returns. They may
        be on the CPU when the rest is not.

    On CUDA an admitted delivery costs one kernel and one host synchronisation.
    """
    require("labels", labels, torch.int32, ("N", 4))
    device = labels.device
    require("slot_to_row", slot_to_row, torch.int64, ("T", "K"), device)
    require("expert_ids", expert_ids, torch.int64, slot_to_row.shape, device)
    require("sent", sent, torch.int64, ("R",), None if isinstance(sent, Tensor) and sent.is_cpu else device)
    require("received", received, torch.int64, sent.shape, sent.device)
    if not isinstance(rank, int) or isinstance(rank, bool):
        raise TypeError(f"rank is {type(rank).__name__}, required an int")
    if not 0 <= rank < sent.shape[0]:
        raise ValueError(f"rank is {rank}, but the counts are of {sent.shape[0]} ranks")

    if labels.is_cuda:
        from epgate.subjects.kernels.delivery_triton import is_sound

        if is_sound(labels, slot_to_row, expert_ids, rank, sent, received):
            return
    # The kernel says only whether; what and where is worked out here.
    marks, slot_to_row = labels.cpu().numpy(), slot_to_row.cpu()
    breach = _slot_breach(marks, slot_to_row, expert_ids.cpu().numpy(), rank) or _count_breach(
        marks, slot_to_row.numpy(), sent.tolist(), received.tolist()
    )
    if breach or labels.is_cuda:
        raise DeliveryError(f"{breach or 'labels: the delivery changed while it was being checked'} (on rank {rank})")


def _first(wrong: NDArray[Any]) -> tuple[int, int] | None:
    return divmod(int(wrong.argmax()), wrong.shape[1]) if wrong.any() else None


def _slot_breach(labels: NDArray[Any], slot_to_row: Tensor, ids: NDArray[Any], rank: int) -> str | None:
    index = slot_to_row.numpy()
    if at := _first(ids < -1):
        return f"labels: token {at[0]}, slot {at[1]} has the expert id {ids[at]}; only -1 marks an inactive slot"
    active = ids >= 0
    if at := _first(active == (index == -1)):
        if active[at]:
            return f"coverage: token {at[0]}, slot {at[1]} (expert {ids[at]}) has no row"
        return f"coverage: token {at[0]}, slot {at[1]} is inactive, but was given row {index[at]}"
    if at := _first((index < -1) | (index >= len(labels))):
        return f"coverage: token {at[0]}, slot {at[1]} claims row {index[at]}, but there are {len(labels)} rows"

    token, slot = np.nonzero(active)
    row = index[active]
    wanted = np.empty((len(row), 4), np.int64)
    wanted[:, SOURCE], wanted[:, TOKEN], wanted[:, SLOT], wanted[:, EXPERT] = rank, token, slot, ids[active]
    if not (at := _first(labels[row] != wanted)):
        return None  # and no row serves two slots, because its label names only one
    if shared := combine_cpu.map_fault(slot_to_row, len(labels)):
        return f"injectivity: {shared}"
    route, field = at
    claim = f"token {token[route]}, slot {slot[route]} claims row {row[route]}"
    if labels[row[route], SOURCE] == PADDING:
        return f"padding: {claim}, which is padding"
    name = ("source rank", "token", "slot", "expert")[field]
    return f"labels: {claim}, whose {name} is {labels[row[route], field]}, required {wanted[at]}"


def _count_breach(labels: NDArray[Any], index: NDArray[Any], sent: list[int], received: list[int]) -> str | None:
    unclaimed = labels[:, SOURCE] != PADDING
    claims = index[index >= 0]
    unclaimed[claims] = False
    if unclaimed.any():
        row = int(unclaimed.argmax())
        source, token, slot, expert = labels[row]
        return (
            f"accounting: no slot claims row {row}, "
            f"labelled source rank {source}, token {token}, slot {slot}, expert {expert}"
        )
    for peer, (there, back) in enumerate(zip(sent, received, strict=True)):
        if there != back or there < 0:
            return f"accounting: {there} rows were sent to rank {peer}, which says it returns {back}"
    if sum(sent) != len(claims):
        return f"accounting: the counts add up to {sum(sent)} rows, but {len(claims)} real rows came back"
    return None
