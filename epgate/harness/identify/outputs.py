"""A subject's outputs for the same tokens, from every rank and from both times that they were sent."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from epgate.gates.core.snapshot import raw
from epgate.gates.identify.sums import answer_key
from epgate.gates.identify.tokens import unpack


@dataclass(frozen=True)
class Outputs:
    """A subject's distinct outputs. One whose bits depend on nothing but the token has just one."""

    outputs: tuple[Tensor, ...]  # each BF16 [T,H]; the first is rank 0's, in full batches
    ranks: tuple[int, ...]  # the first rank that gave each
    varies_with: tuple[str, ...]

    @classmethod
    def from_facts(cls, facts: Mapping[str, str], world: int) -> "Outputs":
        packed = [[facts[answer_key(rank, again)] for again in (False, True)] for rank in range(world)]
        senders: dict[str, int] = {}
        for rank, both in enumerate(packed):
            for text in both:
                senders.setdefault(text, rank)
        causes = {
            "rank": any(first != packed[0][0] for first, _ in packed),
            "batch": any(first != again for first, again in packed),
        }
        return cls(
            tuple(unpack(text)["out"] for text in senders),
            tuple(senders.values()),
            tuple(cause for cause, holds in causes.items() if holds),
        )

    def differ_from(self, values: Tensor) -> Tensor:
        """Where [T,H] any of the outputs differs from these values."""
        wrong = torch.zeros(values.shape, dtype=torch.bool)
        for output in self.outputs:
            wrong |= raw(output) != raw(values)
        return wrong


def disagreement(first: Outputs, second: Outputs) -> Tensor:
    """Where [T,H] any output of one subject differs from any of the other, on whichever rank and in any batch."""
    return first.differ_from(second.outputs[0]) | second.differ_from(first.outputs[0])


def unlike_values(first: Outputs, second: Outputs, token: int, column: int) -> list[tuple[int, Tensor]] | None:
    """A rank and its output at this element from each subject, chosen so that the two differ, if any do."""
    for rank, output in zip(first.ranks, first.outputs, strict=True):
        for other_rank, other in zip(second.ranks, second.outputs, strict=True):
            if raw(output)[token, column] != raw(other)[token, column]:
                return [(rank, output[token, column]), (other_rank, other[token, column])]
    return None
