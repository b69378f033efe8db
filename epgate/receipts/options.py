"""A subject's options as a receipt records them. A value that holds a path or a secret is kept as a digest."""

import hashlib
import json
from collections.abc import Mapping


def conceal(value: object) -> str:
    return "sha256:" + hashlib.sha256(_canonical(value).encode()).hexdigest()


def same_options(recorded: Mapping[str, object], wanted: Mapping[str, object]) -> bool:
    """Compared as JSON text, since Python takes True for 1."""
    return recorded.keys() == wanted.keys() and all(
        _canonical(recorded[name]) == _canonical(value) or recorded[name] == conceal(value)
        for name, value in wanted.items()
    )


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=repr)
