"""Keeps Python's garbage collector away from what imports leave behind. It would add half to the time of torch's."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 200_000  # between two collections


@contextmanager
def long_lived() -> Iterator[None]:
    """What is made inside is never scanned, so processes that are forked later also go on sharing its pages."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def collect_seldom() -> None:
    """For a whole program that runs no subject."""
    gc.set_threshold(_NEW_OBJECTS)
    atexit.register(gc.freeze)
