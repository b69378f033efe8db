"""Transports whose buffers the cleanup registry owns."""

import torch.distributed as dist

from epgate.subjects import lifetime
from epgate.subjects.transports.all_to_all import AllToAll


class Staging:
    def destroy(self):
        dist.barrier()


class Private(AllToAll):
    features = ("cleanup-registry",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.owned = lifetime.own(Staging, lambda buffer: buffer.destroy())
        self.buffer = self.owned.value

    def close(self):
        self.owned.release()


class Shared(AllToAll):
    """As DeepEP's subjects: one buffer serves all instances, and lasts until the cleanup."""

    features = ("cleanup-registry",)
    owned = None

    def __init__(self, *arguments):
        super().__init__(*arguments)
        if Shared.owned is None or Shared.owned.released:
            Shared.owned = lifetime.own(Staging, lambda buffer: buffer.destroy())
        self.buffer = Shared.owned.value


class Stuck(AllToAll):
    """Its buffer cannot be destroyed."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        lifetime.own(Staging, self.refuse)

    @staticmethod
    def refuse(buffer):
        buffer.destroy()
        raise OSError("busy, with the process group still up")
