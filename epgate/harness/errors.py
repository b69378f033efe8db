"""Exit codes, and the error that means the request itself was bad."""

from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    NOT_MEASURED = 3
    INTERNAL = 4


class UsageError(ValueError):
    """Bad usage or a bad input file. The message names the cause; the command prints it and exits 2."""
