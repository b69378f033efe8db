"""Single messages in place of collectives on the CPU, where gloo's cost three times as much or more."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor

from epgate.subjects.transports.peers import Peers

_TAG = 0x4550  # apart from the caller's own messages on this group


class DirectPeers(Peers):
    def all_gather(self, mine: Tensor) -> Tensor:
        if self.device.type != "cpu":
            return super().all_gather(mine)
        table = mine.new_empty(self.world, len(mine))
        if self.rank:
            self._exchange(send=[(0, mine)], receive=[(0, table)])
        else:
            table[0] = mine
            self._exchange(receive=enumerate(table.unbind()[1:], start=1))
            self._exchange(send=((rank, table) for rank in range(1, self.world)))
        return table

    def move_few(self, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        """As `move`, for contiguous rows that go to few ranks and never to this one."""
        if self.device.type != "cpu":
            return self.move([rows], send, receive)[0]
        arrived = rows.new_empty(sum(receive), *rows.shape[1:])
        self._exchange(enumerate(rows.split(send)), enumerate(arrived.split(receive)))
        return arrived

    def _exchange(self, send: Iterable[tuple[int, Tensor]] = (), receive: Iterable[tuple[int, Tensor]] = ()) -> None:
        group = self.group
        pending = [dist.irecv(part, group=group, tag=_TAG, group_src=rank) for rank, part in receive if part.numel()]
        pending += [dist.isend(part, group=group, tag=_TAG, group_dst=rank) for rank, part in send if part.numel()]
        for work in filter(None, pending):
            work.wait()
