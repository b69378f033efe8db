"""Whether Python would run other code than a source file holds."""

import importlib.util
import marshal
import os
import warnings
from pathlib import Path

_BY_DATE, _UNCHECKED = 0, 1  # how a .pyc says that Python is to check it


def is_out_of_date(source: str) -> bool:
    """Python takes a .pyc as fresh after an edit of the same size in the same second, and an unchecked one always."""
    try:
        cached, status = Path(importlib.util.cache_from_source(source)).read_bytes(), os.stat(source)
        if cached[:8] == _header(_UNCHECKED):
            return cached[8:16] != importlib.util.source_hash(Path(source).read_bytes())
        if cached[:16] != _header(_BY_DATE, int(status.st_mtime), status.st_size):
            return False
        with warnings.catch_warnings(action="ignore"):  # the import gives them
            code = compile(Path(source).read_bytes(), source, "exec", dont_inherit=True)
        return bool(marshal.loads(cached[16:]) != code)
    except SyntaxError:
        return True
    except (OSError, ValueError, EOFError, NotImplementedError):
        return False


def was_overtaken(source: str) -> bool:
    """As `is_out_of_date`, for a library's thousands of files: only one that is newer than its .pyc is read."""
    try:
        newer = os.stat(source).st_mtime_ns > os.stat(importlib.util.cache_from_source(source)).st_mtime_ns
    except (OSError, NotImplementedError):
        return False
    return newer and is_out_of_date(source)


def _header(*words: int) -> bytes:
    return importlib.util.MAGIC_NUMBER + b"".join((word & 0xFFFFFFFF).to_bytes(4, "little") for word in words)
