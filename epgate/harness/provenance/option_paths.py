"""An option may give a path. That file is read, whichever checkout the subject runs from."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

OPTION = "@"  # `@2/PATH` is PATH from where the third string among the options leads


class OptionPaths:
    def __init__(self, options: Mapping[str, object]) -> None:
        self._texts = [os.path.expanduser(text) for text in _strings(options)]

    def way_to(self, path: Path) -> str | None:
        """From the option that leads nearest to it, if one leads to it."""
        ways = [
            (len(top.parts), os.path.normpath(f"{OPTION}{at}/{path.relative_to(top)}"))
            for at, text in enumerate(self._texts)
            if os.path.normpath(text) not in (".", "/") and "\0" not in text
            for top in (Path(os.path.abspath(text)), Path(os.path.realpath(text)))
            if path.is_relative_to(top)
        ]
        return max(ways)[1] if ways else None

    def follow(self, way: str) -> Path | None:
        """It is relative if the option is."""
        at, _, rest = way.removeprefix(OPTION).partition("/")
        return Path(self._texts[int(at)], rest) if at.isdecimal() and int(at) < len(self._texts) else None


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in (value[key] for key in sorted(value, key=str)) if isinstance(value, Mapping) else value:
            yield from _strings(item)
