"""`epgate run` from Python, and as pytest tests. See docs/pytest.md."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from epgate.harness.admission.policy_run import PolicyRun, request_beside_policy
from epgate.harness.errors import UsageError
from epgate.harness.inputs.project import make_request, read_options
from epgate.harness.provenance.spec import find_subject
from epgate.harness.provenance.tracer import Tracer
from epgate.harness.ranks import launched
from epgate.harness.run.request import Request
from epgate.harness.run.runner import run_request
from epgate.harness.run.session import Report

AnyPath = str | os.PathLike[str]


def run(
    *subjects: type | str,
    out: AnyPath | None = None,
    key: AnyPath | None = None,
    verbose: bool = False,
    policy: AnyPath | None = None,
    **options: Any,
) -> Report:
    """Measure subjects on real ranks, and write signed receipts. A failed gate is in the report, and is not raised.

    `options` are those of `epgate run`. Raises `UsageError` where the command would exit 2. With a `policy`, the
    verdict is that of `verify`.
    """
    given = _given(subjects, {**options, "out": out, "key": key}, [Path.cwd()], "epgate.run")
    console = Console(highlight=False, quiet=not verbose)
    if policy is None:
        report = run_request(make_request(**given), console)
    else:
        report = PolicyRun(Path(policy), request_beside_policy(given), console).run()
    if report.unsaved and not verbose:
        warnings.warn(f"NOT SAVED: {report.unsaved}", stacklevel=2)
    if report.interrupted:
        raise KeyboardInterrupt
    return report


def gate_tests(subject: type | str, **options: Any) -> Callable[[], None]:
    """Assign this to a `test_` name in a test file, and pytest collects one test for each gate, world and routing."""

    # Without the plugin, pytest collects this function in their place.
    def stand_in() -> None:
        raise UsageError(
            "epgate's pytest plugin is not loaded. Install epgate, or give -p epgate.harness.pytest_plugin."
        )

    vars(stand_in)["epgate_tests"] = (subject, options)
    return stand_in


def request_of(subjects: Sequence[type | str], given: Mapping[str, Any], bases: Sequence[Path], source: str) -> Request:
    return make_request(**_given(subjects, given, bases, source))


def _given(
    subjects: Sequence[type | str], given: Mapping[str, Any], bases: Sequence[Path], source: str
) -> dict[str, Any]:
    if any(isinstance(finder, Tracer) for finder in sys.meta_path):
        raise UsageError(f'Each rank imports the subject\'s file, so call {source} under `if __name__ == "__main__":`.')
    if launched.world():
        raise UsageError(f"{source} starts its own ranks. Under torchrun, use `-m epgate run`.")
    names = [subject if isinstance(subject, str) else find_subject(subject).given for subject in subjects]
    stated = {name: value for name, value in given.items() if value is not None}
    return read_options({**stated, "subjects": names}, bases, source)
