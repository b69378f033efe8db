"""Does the subject's `admit` accept a sound delivery, and refuse each breach of one?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from epgate.gates.core.case import Case, CaseBuilder
from epgate.gates.core.context import RankContext
from epgate.gates.inputs.routing import routes_of

PEERS, RANK = 4, 2
SOURCE, TOKEN, SLOT, EXPERT = range(4)


@dataclass
class _Delivery:
    labels: Tensor  # int32 [N,4]; the first and last rows are padding
    slot_to_row: Tensor
    expert_ids: Tensor
    sent: Tensor
    received: Tensor
    at: tuple[int, int]  # the active slot that a breach is made at

    @property
    def row(self) -> int:
        return int(self.slot_to_row[self.at])

    def count(self, rows: int) -> None:
        """Keep the accounts straight, so that only the breach under test is left to find."""
        peer = int(self.expert_ids[self.at]) % PEERS
        self.sent[peer] += rows
        self.received[peer] += rows


def _uncovered(d: _Delivery) -> None:
    d.labels[d.row, SOURCE] = -1
    d.slot_to_row[d.at] = -1
    d.count(-1)


def _shared_row(d: _Delivery) -> None:
    d.labels[d.row, SOURCE] = -1
    d.slot_to_row[d.at] = d.slot_to_row[1 if d.at[0] != 1 else 2, 0]
    d.count(-1)


def _exchanged_rows(d: _Delivery) -> None:
    other = (1 if d.at[0] != 1 else 2, 0)
    d.slot_to_row[d.at], d.slot_to_row[other] = int(d.slot_to_row[other]), d.row


def _label(field: int) -> Callable[[_Delivery], None]:
    def breach(d: _Delivery) -> None:
        d.labels[d.row, field] += 1

    return breach


def _unclaimed(d: _Delivery) -> None:
    d.labels[-1] = d.labels[d.row]
    d.count(1)


def _inactive_with_a_row(d: _Delivery) -> None:
    d.expert_ids[d.at] = d.labels[d.row, EXPERT] = -1


def _padding_claimed(d: _Delivery) -> None:
    d.labels[d.row, SOURCE] = -1
    d.count(-1)


def _row_out_of_range(d: _Delivery) -> None:
    d.slot_to_row[d.at] = d.row + len(d.labels)


def _counts_disagree(d: _Delivery) -> None:
    d.received[int(d.expert_ids[d.at]) % PEERS] -= 1
    d.received[(int(d.expert_ids[d.at]) + 1) % PEERS] += 1


BREACHES: dict[str, Callable[[_Delivery], None]] = {
    "an active slot with no row": _uncovered,
    "a row that serves two slots": _shared_row,
    "two slots' rows exchanged": _exchanged_rows,
    "a wrong source rank": _label(SOURCE),
    "a wrong token": _label(TOKEN),
    "a wrong slot": _label(SLOT),
    "a wrong expert": _label(EXPERT),
    "a real row that no slot claims": _unclaimed,
    "an inactive slot with a row": _inactive_with_a_row,
    "a slot that claims padding": _padding_claimed,
    "a row out of range": _row_out_of_range,
    "counts that disagree": _counts_disagree,
    "counts that agree, but not with the rows": lambda d: d.count(1),
}


def cases(builder: CaseBuilder) -> Iterator[Case]:
    for tokens in (5, builder.tokens(4099)):
        for breach in (None, *BREACHES):
            yield builder.case(f"{breach or 'sound'}, T={tokens}", sizes={"max_tokens": tokens}, breach=breach)


def _sound(context: RankContext, at: tuple[int, int]) -> _Delivery:
    rng, ids = np.random.default_rng(context.seed), routes_of(context.spec).ids
    ids[3, ::2] = -1
    tokens, slots = np.nonzero(ids >= 0)
    rows = 1 + rng.permutation(len(tokens) + 3)[: len(tokens)]
    labels = rng.integers(0, 3, (len(tokens) + 5, 4))
    labels[:, SOURCE] = -1
    labels[rows] = np.stack([np.full_like(tokens, RANK), tokens, slots, ids[tokens, slots]], axis=1)
    slot_to_row = np.full(ids.shape, -1)
    slot_to_row[tokens, slots] = rows
    counts = np.bincount(ids[tokens, slots] % PEERS, minlength=PEERS)
    sent, received = torch.tensor(counts), torch.tensor(counts)
    return _Delivery(torch.tensor(labels).int(), torch.tensor(slot_to_row), torch.tensor(ids), sent, received, at)


def run(context: RankContext) -> None:
    subject, breach = context.open(), context.params["breach"]

    def admit(labels: Tensor, slot_to_row: Tensor, expert_ids: Tensor, sent: Tensor, received: Tensor) -> None:
        subject.admit(labels, slot_to_row, expert_ids, RANK, sent, received)

    for at in ((0, 0), (context.geometry.max_tokens - 1, context.geometry.top_k - 1)):
        delivery = _sound(context, at)
        if breach:
            BREACHES[breach](delivery)
        inputs = {name: value.to(context.device) for name, value in vars(delivery).items() if name != "at"}
        if breach:
            context.refuses("combine", f"{breach}, at token {at[0]}, slot {at[1]},", admit, **inputs)
        else:
            with context.unchanged("combine", **inputs):
                context.call("combine", admit, **inputs)
