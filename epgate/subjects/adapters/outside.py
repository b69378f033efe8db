"""What the adapters of transformers, torchtitan and Megatron-Core share."""

from collections.abc import Callable


def import_problem(load: Callable[[], object], extra: str) -> str | None:
    """Why `load` cannot import its library, for `unavailable`."""
    try:
        load()
    except Exception as error:  # a broken or newer install fails in more ways than ImportError
        return f"{type(error).__name__}: {error} (install epgate's `{extra}` extra)"
    return None
