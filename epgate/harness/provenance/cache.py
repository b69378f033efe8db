"""Where provenance keeps what it can always work out again. Nothing fails for want of it."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """A folder that only this user can write to, or None if there is no such place."""
    for top in _tops():
        folder = Path(top, name).absolute()
        try:
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK):
                return folder
        except OSError:
            continue
    return None


def _tops() -> Iterator[str]:
    user = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    yield os.environ.get("EPGATE_CACHE") or os.path.join(user, "epgate")
    yield os.path.join(tempfile.gettempdir(), f"epgate-cache-{os.getuid()}")
