"""Ctrl-C and the other signals to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from epgate.harness.ranks.process import STOPS


@dataclass
class Interrupts:
    """The first signal raises KeyboardInterrupt, unless it comes in a clean-up. Later ones wait for the clean-up."""

    received: bool = False
    winding_down: bool = False

    def handle(self, number: int, frame: FrameType | None) -> None:
        first, self.received = not self.received, True
        if first and not self.winding_down:
            raise KeyboardInterrupt


@contextmanager
def one_interrupt() -> Iterator[Interrupts]:
    interrupts = Interrupts()
    in_main = threading.current_thread() is threading.main_thread()
    # A signal that the caller ignores, as under nohup, stays ignored.
    handled = [number for number in STOPS if in_main and (number != signal.SIGHUP or not signal.getsignal(number))]
    before = {number: signal.signal(number, interrupts.handle) for number in handled}
    try:
        yield interrupts
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
