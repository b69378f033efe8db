"""Why a key, a policy or a receipt was refused."""


class BadKey(ValueError):
    """Not a key that receipts can be signed or verified with."""


class BadPolicy(ValueError):
    """A policy that is empty, misspelt or otherwise says nothing certain."""


class Rejected(ValueError):
    """A file that is forged, damaged, untrusted or of an unknown format."""


class NotAdmitted(RuntimeError):
    """The run-time guard's refusal. The message says what is missing and how to measure it."""
