"""Keeps a run's receipts on disk while it is under way, so that a lost machine loses little."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from epgate.harness.run.measurement import Measurement
from epgate.harness.run.signing import Signing, receipt_path
from epgate.receipts.schema import Receipt

# Binding a large library or signing through a service is slow, so saving may take only this part of a run's time.
_PART_OF_THE_TIME = 0.04
_HEAD_START_SECONDS = 0.25


class Checkpoints:
    """One file for each setting. Each save replaces it whole, and the last one is the run's receipt.

    A thread saves, because the mode after the last that ended may be the one that never does.
    """

    def __init__(self, run: str, signing: Signing, out: Path) -> None:
        self.on_new_file: Callable[[Path], None] = lambda path: None
        self._run, self._signing, self._out = run, signing, out
        self._measurements: Sequence[Measurement] = ()
        self._paths: dict[Measurement, Path] = {}
        self._with_failures: set[Measurement] = set()  # on disk
        self._unsaved: dict[Measurement, None] = {}
        self._changed, self._stopped, self._saving = threading.Condition(), False, threading.Lock()
        self._thread = threading.Thread(target=self._keep_up, daemon=True)

    def start(self, measurements: Sequence[Measurement]) -> None:
        self._measurements = measurements
        for measured in measurements:
            measured.keeps = True
            measured.on_change, measured.on_failure = self._save_soon, self._save
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join()

    def write(self, measured: Measurement, receipt: Receipt) -> Path:
        if measured not in self._paths:
            self._paths[measured] = receipt_path(receipt, self._out)
            self.on_new_file(self._paths[measured])
        self._signing.overwrite(receipt, self._paths[measured])
        if any(result.verdict == "failed" for result in receipt.results):
            self._with_failures.add(measured)
        return self._paths[measured]

    def discard_passes(self) -> None:
        """Removes the files that hold no failure."""
        for measured in self._paths.keys() - self._with_failures:
            with contextlib.suppress(OSError):
                self._paths[measured].unlink()

    def _save_soon(self, measured: Measurement) -> None:
        with self._changed:
            self._unsaved[measured] = None
            self._changed.notify()

    def _save(self, measured: Measurement) -> None:
        # Whatever goes wrong, the earlier file stays true, and the run's end meets the same error and reports it.
        with self._saving, contextlib.suppress(Exception):
            if not self._stopped:
                self.write(measured, measured.checkpoint(self._run, self._measurements))

    def _keep_up(self) -> None:
        credit, then = _HEAD_START_SECONDS, time.monotonic()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopped, max(-credit, 0) / _PART_OF_THE_TIME)
                self._changed.wait_for(lambda: self._stopped or self._unsaved)
                if self._stopped:
                    return
                measured = next(iter(self._unsaved))
                del self._unsaved[measured]
            start = time.monotonic()
            self._save(measured)
            credit = min(credit + (start - then) * _PART_OF_THE_TIME, _HEAD_START_SECONDS)
            then = time.monotonic()
            credit -= then - start
