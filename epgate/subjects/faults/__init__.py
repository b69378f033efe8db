"""Seeded faults, and sound subjects that differ in legal ways, for `selftest`.

`selftest` finds the marked classes by reading these files, and loads each like any user's subject. The first
line of a fault's docstring says what it does wrong.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def fault(gate: str) -> Callable[[T], T]:
    """Mark a class that this gate must fail."""
    return lambda cls: cls


def sound(cls: T) -> T:
    """Mark a class that every gate must pass."""
    return cls
