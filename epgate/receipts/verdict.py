"""The three verdicts, and how they merge."""

from collections.abc import Iterable
from typing import Literal

Verdict = Literal["passed", "failed", "not_measured"]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Merge worst first. Nothing at all is not a pass."""
    seen = set(verdicts)
    if "failed" in seen:
        return "failed"
    return "passed" if seen == {"passed"} else "not_measured"
