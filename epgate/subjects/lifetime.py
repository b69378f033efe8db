"""The cleanup registry that every transport shares.

A communication buffer must be destroyed on every rank, in the same order, while its process
group still exists. So cleanups run newest first, and one that raises stays registered together
with all older ones: a second attempt continues in the same order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Owned(Generic[T]):
    """A resource and the way to destroy it. Made by `Registry.own`."""

    def __init__(self, registry: Registry, value: T, destroy: Callable[[T], object]) -> None:
        self._registry = registry
        self._value = value
        self._destroy = destroy
        self.released = False

    @property
    def value(self) -> T:
        if self.released:
            raise RuntimeError("this resource was destroyed by close() or by a context reset")
        return self._value

    def release(self) -> None:
        """Destroy the resource once. If that raises, it stays owned and can be released again."""
        if self.released:
            return
        self._destroy(self._value)
        self.released = True
        del self._value
        self._registry._owned.remove(self)


class Registry:
    """Resources in the order of their allocation."""

    def __init__(self) -> None:
        self._owned: list[Owned[Any]] = []

    def __len__(self) -> int:
        return len(self._owned)

    def own(self, allocate: Callable[[], T], destroy: Callable[[T], object]) -> Owned[T]:
        """Allocate a resource and register it. A failed allocation registers nothing."""
        owned = Owned(self, allocate(), destroy)
        self._owned.append(owned)
        return owned

    def run(self) -> None:
        """Release everything, newest first. The first failure propagates and stops the run."""
        while self._owned:
            self._owned[-1].release()


REGISTRY = Registry()


def own(allocate: Callable[[], T], destroy: Callable[[T], object]) -> Owned[T]:
    """Allocate a resource that this process destroys before its process group goes."""
    return REGISTRY.own(allocate, destroy)


def run_cleanups() -> None:
    """Release every resource of this process: before process-group teardown, or to reset."""
    REGISTRY.run()
