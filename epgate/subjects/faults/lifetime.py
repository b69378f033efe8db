"""Faults in how long a communication buffer lives."""

from contextlib import suppress
from typing import Any, ClassVar, cast

from epgate.subjects import lifetime
from epgate.subjects.faults import fault
from epgate.subjects.redundant.buffer import Buffer
from epgate.subjects.redundant.distributed import DistributedBuffer
from epgate.subjects.redundant.subject import RedundantExperts
from epgate.subjects.transports.all_to_all import AllToAll


@fault("lifetime")
class LosesBuffer(RedundantExperts):
    """Gives its buffer up before destroying it, so a destroy that raises can never be tried again."""

    _closed = False

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            super().close()


@fault("lifetime")
class HidesFailedDestroy(RedundantExperts):
    """Swallows the error of a destroy that failed."""

    def close(self) -> None:
        with suppress(Exception):
            super().close()


@fault("lifetime")
class RegistersBeforeAllocating(RedundantExperts):
    """Registers its buffer first, so the cleanup destroys one that was never allocated."""

    def allocate(self, slots: int, padding: int) -> Buffer:
        buffer = DistributedBuffer.__new__(DistributedBuffer)
        early = lifetime.own(lambda: [buffer], lambda held: held[0].destroy() if held else None)
        cast(Any, buffer).__init__(self.peers.group, self.geometry, self.peers.device, slots, padding)
        early.value.clear()
        early.release()
        return buffer


class Staging:
    """Stands for memory that a transport maps across its ranks."""

    def destroy(self) -> None: ...


@fault("lifetime")
class NeverRegistersBuffer(AllToAll):
    """Destroys its buffer in close() alone, so an instance that is still open outlives the process group."""

    features = ("cleanup-registry",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._owned = lifetime.Registry().own(Staging, lambda buffer: buffer.destroy())
        self.buffer = self._owned.value

    def close(self) -> None:
        self._owned.release()


@fault("lifetime")
class KeepsDestroyedBuffer(AllToAll):
    """Shares one buffer among its instances, and still hands it out after a context reset has destroyed it."""

    features = ("cleanup-registry",)
    _shared: ClassVar[list[Staging]] = []

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self._shared:
            self._shared.append(lifetime.own(Staging, lambda buffer: buffer.destroy()).value)
        self.buffer = self._shared[0]
