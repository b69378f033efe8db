"""The events of one run, sorted, and the files that have been bound from them so far."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from epgate.harness.provenance.naming import FileNaming
from epgate.harness.provenance.option_paths import OptionPaths
from epgate.harness.provenance.privacy import encodable, scrub
from epgate.harness.provenance.spec import SubjectSpec
from epgate.receipts.schema import SourceFile


class Observed:
    def __init__(self, spec: SubjectSpec, seen: Iterable[Any], elsewhere: Iterable[Any], options: OptionPaths) -> None:
        self.spec, self.options = spec, options
        self.events: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        for kind, *rest in sorted({tuple(event) for event in seen}):
            self.events[kind].append(tuple(rest))
        self.made = {path for (path,) in self.events["made"]} | {e[1] for e in elsewhere if e[0] == "made"}
        self.made.discard(spec.file)
        self.began = min((int(began) for (began,) in self.events["began"]), default=0)
        self.naming = FileNaming(spec, {event[0]: event[1] for event in self.events["location"]})
        self.unbound: dict[str, set[str]] = defaultdict(set)
        for reason, name in self.events["unbound"]:
            self.unbound[reason].add(name)
        self.bound: dict[str, list[SourceFile]] = {}
        self.headers: set[str] = set()  # the bound files that a program read

    def compared(self) -> Iterator[tuple[Path, SourceFile]]:
        return ((Path(name), file) for name, files in self.bound.items() for file in files if file.check != "guard")

    def by_option(self, path: Path) -> str | None:
        way = self.options.way_to(path)
        return encodable(way) if way and scrub(way) == way else None


def is_intermediate(path: Path) -> bool:
    in_build_folder = (
        os.path.exists(f"{p}/CMakeCache.txt") and not os.path.exists(f"{p}/CMakeLists.txt") for p in path.parents
    )
    return path.suffix in (".o", ".d") or "CMakeFiles" in path.parts or any(in_build_folder)
