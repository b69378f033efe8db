"""Finds receipt files and opens them."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from epgate.harness.errors import UsageError
from epgate.receipts import envelope
from epgate.receipts.errors import Rejected
from epgate.receipts.keys import PublicKey
from epgate.receipts.lean import for_judging
from epgate.receipts.schema import Receipt


@dataclass
class ReceiptFiles:
    """The files of a folder of receipts: those that opened, and those that were rejected."""

    checked: bool  # whether signatures were
    opened: dict[str, envelope.Opened] = field(default_factory=dict)  # by file
    rejected: list[tuple[str, str]] = field(default_factory=list)  # file, why

    @property
    def receipts(self) -> list[Receipt]:
        return [item.receipt for item in self.opened.values()]


def read_receipts(paths: Iterable[Path], trusted: Collection[PublicKey] | None, *, lean: bool = False) -> ReceiptFiles:
    """The named files and every `*.json` under the named folders. With `trusted` None, signatures are not checked.

    `lean` keeps only what the admission decision reads, so that many receipts take little memory.
    """
    receipt_files = ReceiptFiles(checked=trusted is not None)
    seen: set[tuple[int, int]] = set()
    for path in paths:
        if not os.path.lexists(path):
            raise UsageError(f"{path}: there is no such receipt or folder of receipts")
        for file in _files(str(path), seen, receipt_files.rejected):
            try:
                with open(file, "rb") as stream:
                    data = stream.read(min(os.fstat(stream.fileno()).st_size, envelope.MAX_BYTES) + 1)
                opened = envelope.open_unchecked(data) if trusted is None else envelope.open_trusted(data, trusted)
                receipt_files.opened[file] = replace(opened, receipt=for_judging(opened.receipt)) if lean else opened
            except OSError as error:
                receipt_files.rejected.append((file, f"it cannot be read: {error.strerror}"))
            except Rejected as error:
                receipt_files.rejected.append((file, str(error)))
    return receipt_files


def _files(top: str, seen: set[tuple[int, int]], rejected: list[tuple[str, str]]) -> Iterator[str]:
    """Each once, however it is reached. What cannot be read is rejected, since it might hold a failure."""
    waiting = [top]
    while waiting:
        path = waiting.pop()
        try:
            status = os.stat(path)
            if (status.st_dev, status.st_ino) in seen and status.st_ino:
                continue
            seen.add((status.st_dev, status.st_ino))
            if stat.S_ISDIR(status.st_mode):
                with os.scandir(path) as entries:
                    wanted = [entry.path for entry in entries if entry.name.endswith(".json") or entry.is_dir()]
                waiting += sorted(wanted, reverse=True)
            elif stat.S_ISREG(status.st_mode):
                yield path
            else:
                rejected.append((path, "it is not a regular file"))
        except OSError as error:
            rejected.append((path, f"it cannot be read: {error.strerror}"))
