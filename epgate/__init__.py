"""Decides whether a Mixture-of-Experts kernel or transport may be used."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from epgate.harness.admission.guard import require_admitted as require_admitted
    from epgate.harness.api import gate_tests as gate_tests
    from epgate.harness.api import run as run
    from epgate.harness.errors import UsageError as UsageError
    from epgate.harness.run.session import Report as Report
    from epgate.receipts.errors import NotAdmitted as NotAdmitted

__version__ = "0.1.0"

# Imported on first use, so that a trainer that only wants a kernel does not load the harness.
_PUBLIC = {
    "NotAdmitted": "epgate.receipts.errors",
    "Report": "epgate.harness.run.session",
    "UsageError": "epgate.harness.errors",
    "gate_tests": "epgate.harness.api",
    "require_admitted": "epgate.harness.admission.guard",
    "run": "epgate.harness.api",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'epgate' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
