"""An option may give an absolute path into a checkout. That file is read, whichever checkout the subject runs from."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from epgate.receipts.schema import SourceFile


def named_copies(options: Mapping[str, object], files: Sequence[SourceFile], own: Path) -> dict[Path, SourceFile]:
    """Where the options lead to files that were bound relative to `own`, the subject's file."""
    matches = [
        (length, copy, file)
        for named in absolute_paths(options)
        for file in files
        if file.origin == "subject" and file.check != "guard"
        for length, copy in _copies(named, Path(file.path), own)
    ]
    # A path that ends in a/t.json names that file, and not a t.json beside the subject.
    return {copy: file for _, copy, file in sorted(matches, key=lambda match: match[0])}


def _copies(named: Path, relative: Path, own: Path) -> Iterator[tuple[int, Path]]:
    """Each with the number of names that speak for it."""
    parts = tuple(part for part in relative.parts if part != "..")
    for length in range(1, len(parts) + 1):
        if named.parts[-length:] == parts[:length]:
            yield len(parts), named.joinpath(*parts[length:])
    for top in own.parents:  # it may name a whole checkout
        if os.path.isfile(twin := named / own.relative_to(top)):
            yield len(own.parts) + len(parts), Path(os.path.normpath(twin.parent / relative))


def absolute_paths(value: object) -> Iterator[Path]:
    if isinstance(value, str):
        if os.path.isabs(path := os.path.expanduser(value)):
            yield Path(os.path.normpath(path))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from absolute_paths(item)
