"""Subjects that are right only while their group is the whole job."""

import torch
import torch.distributed as dist
from torch import Tensor

from epgate.subjects.faults import fault
from epgate.subjects.faults.experts_sound import LoopOnRanks
from epgate.subjects.faults.transports import Route, Sent, Transport, exchange
from epgate.subjects.protocols import Geometry
from epgate.subjects.redundant.buffer import Buffer
from epgate.subjects.redundant.distributed import DistributedBuffer
from epgate.subjects.redundant.subject import RedundantExperts


def _whole_job() -> dist.ProcessGroup:
    """What a collective gets when `group=` is left out."""
    return dist.distributed_c10d._get_default_group()


@fault("subgroups")
class ForgetsItsGroup(Transport):
    """Talks to the whole job, whatever group it is given."""

    def __init__(self, group: dist.ProcessGroup, geometry: Geometry, device: torch.device) -> None:
        super().__init__(_whole_job(), geometry, device)


@fault("subgroups")
class TakesTheGlobalRank(Transport):
    """Numbers its experts from its rank in the job."""

    def own_rank(self) -> int:
        return dist.get_rank()

    def send(self, x: Tensor, route: Route) -> Sent:
        (rows, experts, route), local = super().send(x, route), self.geometry.experts // self.world
        return rows, self.own_rank() * local + experts % local, route


@fault("subgroups")
class TakesGroupsForConsecutive(TakesTheGlobalRank):
    """Takes its rank in the job modulo the group's size for its own, which is wrong only in a strided group."""

    def own_rank(self) -> int:
        return dist.get_rank() % self.world


@fault("subgroups")
class LayerForgetsItsGroup(LoopOnRanks):
    """Leaves `group=` out of its all-to-all."""

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return exchange(rows, sent, received, _whole_job())


@fault("subgroups")
class LayerTakesTheGlobalRank(LoopOnRanks):
    """Finds its experts from its rank in the job, and leaves the rows of any others zero."""

    def own_rank(self) -> int:
        return dist.get_rank()

    def local_experts(self, rows: Tensor, experts: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        return super().local_experts(rows, experts, w_gate_up, w_down) * (self.own_rank() == self.group.rank())


@fault("subgroups")
class LayerTakesGroupsForConsecutive(LayerTakesTheGlobalRank):
    """Takes its rank in the job modulo the group's size for its own, which is wrong only in a strided group."""

    def own_rank(self) -> int:
        return dist.get_rank() % self.group.size()


@fault("subgroups")
class PlansForTheGlobalRank(RedundantExperts):
    """Keeps its experts in the rows that its rank in the job, modulo the group's size, would own."""

    def allocate(self, slots: int, padding: int) -> Buffer:
        buffer = DistributedBuffer(self.peers.group, self.geometry, self.peers.device, slots, padding)
        buffer.first = dist.get_rank() % self.peers.world * buffer.local
        return buffer
