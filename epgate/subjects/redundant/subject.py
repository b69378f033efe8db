"""The subject `redundant-experts`."""

from epgate.subjects.redundant.adapter import Adapter
from epgate.subjects.redundant.buffer import Buffer
from epgate.subjects.redundant.distributed import DistributedBuffer


class RedundantExperts(Adapter):
    """Redundant experts on gloo or NCCL. With the canonical combine, the output's bytes do not depend on the plan."""

    reduction = "canonical_v1"
    default_padding = 16

    def allocate(self, slots: int, padding: int) -> Buffer:
        return DistributedBuffer(self.peers.group, self.geometry, self.peers.device, slots, padding)
