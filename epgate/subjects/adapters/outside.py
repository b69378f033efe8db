"""What the adapters of transformers, torchtitan and Megatron-Core share."""

from collections.abc import Callable

# The libraries trust their callers, so a pass of these gates is not theirs.
ARGUMENTS_NOTE = "the adapter, not the library, refuses wrong shapes, wrong dtypes and ids out of range"


def import_problem(load: Callable[[], object], extra: str) -> str | None:
    """Why `load` cannot import its library, for `unavailable`."""
    try:
        load()
    except Exception as error:  # a broken or newer install fails in more ways than ImportError
        return f"{type(error).__name__}: {error} (install epgate's `{extra}` extra)"
    return None
