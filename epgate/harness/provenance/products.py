"""Remembers which files a run made, and from what, so that a later run that finds them there binds the same."""

import contextlib
import hashlib
import os
import secrets
from pathlib import Path

from pydantic import BaseModel, ValidationError

from epgate.harness.provenance.cache import cache_folder


class _Product(BaseModel):
    sha256: str
    inputs: dict[str, str]  # path -> digest


def remember(path: str, sha256: str, inputs: dict[str, str]) -> None:
    if entry := _entry(path):
        draft = entry.with_name(f".{secrets.token_hex(8)}.tmp")
        with contextlib.suppress(OSError, ValueError):
            draft.write_text(_Product(sha256=sha256, inputs=inputs).model_dump_json(), "utf-8")
            draft.replace(entry)


def inputs_of(path: str, sha256: str) -> dict[str, str] | None:
    """What the run that made this very file had read, or None if no run on this machine made it."""
    try:
        product = _Product.model_validate_json(entry.read_bytes()) if (entry := _entry(path)) else None
    except (OSError, ValidationError):
        return None
    return product.inputs if product and product.sha256 == sha256 else None


def _entry(path: str) -> Path | None:
    folder = cache_folder("products")
    return folder and folder / hashlib.sha256(os.fsencode(path)).hexdigest()
