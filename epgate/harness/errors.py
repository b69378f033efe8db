"""Exit codes, and the errors that end a command with one of them."""

from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    NOT_MEASURED = 3
    INTERNAL = 4


class UsageError(ValueError):
    """Bad usage or a bad input file. The message names the cause; the command prints it and exits 2."""


class CannotMeasure(Exception):
    """The run cannot go on, through no fault of the subject: a host has gone, for example. The command exits 3."""
