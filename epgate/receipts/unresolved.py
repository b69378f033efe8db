"""Failures that went stale, and that no later pass says anything about.

A failure goes stale when any file that it binds changes, even by a comment. If only the failing mode used that file,
the passes beside it are still fresh, and would admit the same fault.
"""

from collections.abc import Sequence

from epgate.receipts.options import same_options
from epgate.receipts.requirement import Evidence, routing_of
from epgate.receipts.schema import Code, Receipt, Result


def is_untouched(failed: Evidence, basis: Sequence[Evidence]) -> bool:
    """Whether the receipts that would admit the subject leave the failing code untried.

    They do if one would have been just as fresh for that code, or if that code has a file that none of them used.
    """
    codes = {item.receipt.subject.code for item in basis}
    then = _digests(failed.receipt.subject.code)
    used = {file.path for code in codes for file in code.files}
    alike = (all(then.get(name, digest) == digest for name, digest in _digests(code).items()) for code in codes)
    return any(alike) or bool(failed.remaining - used)


def was_measured_again(failed: Receipt, result: Result, current: Sequence[Evidence], *, in_a_gate: bool) -> bool:
    """Whether the current code has passed that mode. A crash outside any gate asks only for its setting."""
    setting = failed.setting
    for receipt in (item.receipt for item in current):
        most = receipt.subject.limits.get("max_tokens")
        if isinstance(most, int) and most < setting.geometry.max_tokens:
            return True  # the subject no longer claims that size
        alike = all(
            getattr(receipt.setting, name) == getattr(setting, name)
            for name in ("geometry", "recipe", "device", "world")
        )
        if alike and same_options(failed.subject.options, receipt.subject.options):
            passed = {(r.gate, routing_of(r)) for r in receipt.results if receipt.outcome(r) == "passed"}
            if (result.gate, routing_of(result)) in passed or (passed and not in_a_gate):
                return True
    return False


def _digests(code: Code) -> dict[object, object]:
    found: dict[object, object] = {
        (file.origin, file.path): file.sha256 for file in code.files if file.check != "guard"
    }
    found |= {("library", library.name): library.build for library in code.libraries}
    return found | {("variable", variable.name): variable.value for variable in code.variables}
