"""The two collectives that transports are built from: agree to go on, and move bytes."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.kernels.arguments import resolved

_TEXT_BYTES = 512
_TAG = 0x4550  # apart from the caller's own messages on this group


class PeerRefusal(ValueError):
    """Another rank refused this call, or the ranks are not making the same call."""


@dataclass(frozen=True)
class Agreement:
    counts: list[int]  # what each rank counted for this one
    flagged: bool  # whether any rank set its flag


class Peers:
    """The ranks of one group. Every rank must make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device | str) -> None:
        self.group = group
        self.device = resolved(device)
        self.rank = dist.get_rank(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of the group")
        self.world = dist.get_world_size(group)
        self._on_host = "cpu" in dist.get_backend_config(group)

    def agree(
        self, terms: str, problem: Exception | None = None, counts: Sequence[int] | None = None, flag: bool = False
    ) -> Agreement:
        """Raise on every rank if any has a `problem` or states other `terms`; else exchange one count for each rank.

        A rank with a problem raises it, and the others raise `PeerRefusal`. The group stays usable.
        """
        mine = [problem is not None, zlib.crc32(terms.encode()), flag, *(counts or [0] * self.world)]
        table = self.all_gather(torch.from_numpy(np.array(mine, np.int64))).numpy()
        refused, digests = table[:, 0], table[:, 1]
        if not refused.any() and (digests == mine[1]).all():
            return Agreement(table[:, 3 + self.rank].tolist(), bool(table[:, 2].any()))
        texts = self._all_texts(terms if problem is None else f"{type(problem).__name__}: {problem}")
        if problem is not None:
            raise problem
        if refused.any():
            raise PeerRefusal(f"rank {refused.argmax()} refused the call: {texts[refused.argmax()]}")
        other = (digests != mine[1]).argmax()
        raise PeerRefusal(f"rank {self.rank} is at the {terms}, but rank {other} is at the {texts[other]}")

    def all_gather(self, mine: Tensor) -> Tensor:
        """A small CPU vector from every rank, as [R, n] on the CPU."""
        if self.world == 1:
            return mine[None]
        if not self._on_host:
            # One hop, where NCCL's all-gather relays through other ranks. On a shared GPU each hop waits for a turn.
            table = mine.new_empty(self.world, len(mine), device=self.device)
            dist.all_to_all_single(table, mine.repeat(self.world, 1).to(self.device), group=self.group)
            return table.cpu()
        # Through one rank: 2R single messages. gloo's all-gather sends R squared, and its gather is slow.
        table = mine.new_empty(self.world, len(mine))
        if self.rank:
            self._exchange(send=[(0, mine)], receive=[(0, table)])
        else:
            table[0] = mine
            self._exchange(receive=enumerate(table.unbind()[1:], start=1))
            self._exchange(send=((rank, table) for rank in range(1, self.world)))
        return table

    def move(self, parts: Sequence[Tensor], send: list[int], receive: list[int]) -> list[Tensor]:
        """Send the first `send[0]` rows of each part to rank 0, and so on, in one collective. Not differentiable.

        Parts may have any dtypes and trailing shapes; a row's bytes from all of them travel side by side.
        The results are new and contiguous, ordered by source rank.
        """
        widths = [math.prod(part.shape[1:]) * part.element_size() for part in parts]
        columns = [_as_bytes(part, width) for part, width in zip(parts, widths, strict=True)]
        packed = torch.cat(columns, dim=1) if len(parts) > 1 else columns[0]
        moved = [part.new_empty((sum(receive), *part.shape[1:])) for part in parts]
        places = [_as_bytes(part, width) for part, width in zip(moved, widths, strict=True)]
        arrived = packed.new_empty((sum(receive), sum(widths))) if len(parts) > 1 else places[0]
        dist.all_to_all_single(arrived, packed, receive, send, self.group)
        if len(parts) > 1:
            for place, column in zip(places, arrived.split(widths, dim=1), strict=True):
                place.copy_(column)
        return moved

    def move_few(self, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """As `move`, for contiguous rows that go to few ranks and never to this one."""
        if self.device.type != "cpu":
            return self.move([rows], send, receive)[0]
        arrived = rows.new_empty(sum(receive), *rows.shape[1:])
        self._exchange(enumerate(rows.split(send)), enumerate(arrived.split(receive)))
        return arrived

    def _exchange(self, send: Iterable[tuple[int, Tensor]] = (), receive: Iterable[tuple[int, Tensor]] = ()) -> None:
        group: Any = self.group or dist.group.WORLD
        pending = [group.recv([part], rank, _TAG) for rank, part in receive if part.numel()]
        pending += [group.send([part], rank, _TAG) for rank, part in send if part.numel()]
        for work in pending:
            work.wait()

    def _all_texts(self, text: str) -> list[str]:
        padded = text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")
        table = self.all_gather(torch.frombuffer(bytearray(padded), dtype=torch.uint8)).numpy()
        return [line.tobytes().rstrip(b"\0").decode(errors="replace") for line in table]


def _as_bytes(part: Tensor, width: int) -> Tensor:
    # A dimension of size 0 or 1 may have any stride even when contiguous, which a change of dtype refuses.
    flat = part.detach().contiguous().as_strided((part.numel(),), (1,))
    return flat.view(torch.uint8).view(part.shape[0], width)
