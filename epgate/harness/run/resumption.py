"""Lets a command that was cut off go on where it stopped, when it is given again on the same machine."""

import contextlib
import fcntl
import hashlib
import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.provenance import variables
from epgate.harness.provenance.cache import cache_folder
from epgate.harness.provenance.freshness import Checkout
from epgate.harness.run.plan import ModePlan, SettingPlan
from epgate.harness.run.session import Session
from epgate.receipts.requirement import routing_of
from epgate.receipts.schema import Receipt, Result


class Resumption:
    """A list, in the cache, of the receipts of one command's unfinished runs. The receipts alone are evidence."""

    def __init__(self, session: Session) -> None:
        self._session, self._request = session, session.request
        self._list: IO[str] | None = None

    def remaining(self, plans: list[SettingPlan]) -> list[SettingPlan]:
        """The plans, less the modes that passed before the interrupt for this very code, which the session keeps."""
        if self._request.capture:  # its files may have changed since
            return plans
        request = replace(self._request, fail_fast=False)
        # What steers a run, and its receipts would not show.
        where = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), os.getcwd(), str(request.out)
        same = repr((request.command(), where, [(plan.world, plan.subject.config) for plan in plans]))
        self._list = _locked(hashlib.sha256(same.encode(errors="backslashreplace")).hexdigest())
        if self._list is None:
            return plans
        self._session.checkpoints.on_new_file = self._note
        paths = [path for name in self._list.read().split() if (path := request.out / name).is_file()]
        earlier = read_receipts(paths, [self._session.signing.public_key]).receipts
        left = (self._rest(plan, [one for one in earlier if self._is_of(plan, one)]) for plan in plans)
        return [plan for plan in left if plan]

    def _note(self, path: Path) -> None:
        if self._list:
            with contextlib.suppress(OSError):
                os.write(self._list.fileno(), f"{path.name}\n".encode())
                os.fsync(self._list.fileno())

    def close(self, finished: bool) -> None:
        if self._list:
            with self._list, contextlib.suppress(OSError):
                if finished or not os.fstat(self._list.fileno()).st_size:
                    os.unlink(self._list.name)

    def _is_of(self, plan: SettingPlan, receipt: Receipt) -> bool:
        subject, setting = plan.subject, receipt.setting
        ran = setting.world, setting.geometry, setting.recipe, receipt.subject.name
        if ran != (plan.world, plan.recorded_geometry, plan.recipe, subject.spec.name) or not _holds_any(receipt, plan):
            return False
        evidence = Checkout(subject.spec, options=self._request.options).evidence("", receipt)
        return (
            evidence.stale is None
            and all(getattr(receipt.environment, name) == value for name, value in subject.environment.items())
            and variables.difference(receipt.subject.code.variables, os.environ, ()) is None
        )

    def _rest(self, plan: SettingPlan, earlier: list[Receipt]) -> SettingPlan | None:
        results = [result for receipt in earlier for result in receipt.results]
        failed = {(result.gate, routing_of(result)) for result in results if result.verdict == "failed"}
        for receipt in earlier:
            if failures := tuple(result for result in receipt.results if result.verdict == "failed"):
                self._session.failed_before.append(receipt.model_copy(update={"results": failures}))
        # What failed is measured again, so that this run shows it and saves a case. A teardown may be any mode's fault.
        if not failed <= {mode.key for mode in plan.modes}:
            return plan
        passes = {mode: (one, result) for mode, one, result in _passes(plan, earlier) if mode.key not in failed}
        all_passed = passes and all(mode in passes for mode in plan.modes if mode.cases and mode.asked)
        if all_passed and not any(receipt.complete for receipt in earlier):
            passes.popitem()  # the ranks have yet to be seen to shut down
        for receipt in earlier:
            if own := tuple(result for source, result in passes.values() if source is receipt):
                self._session.kept.append(receipt.model_copy(update={"results": own}))
        rest = tuple(mode for mode in plan.modes if mode not in passes)
        return replace(plan, modes=rest) if not passes or any(mode.asked or mode.cases for mode in rest) else None


def _passes(plan: SettingPlan, earlier: list[Receipt]) -> Iterator[tuple[ModePlan, Receipt, Result]]:
    modes = {mode.key: mode for mode in plan.modes}
    for receipt in earlier:
        for result in receipt.results:
            mode = modes.get((result.gate, routing_of(result)))
            # A run compares bytes between its own worlds, so it needs such a mode at each.
            alone = receipt.outcome(result) == "passed" and not result.invariants
            if mode and alone and result.cases == len(mode.cases):
                yield mode, receipt, result


def _holds_any(receipt: Receipt, plan: SettingPlan) -> bool:
    """A kind that runs in one process may have two plans at world 1, of which one has a process group."""
    keys = {mode.key for mode in plan.modes}
    return any((result.gate, routing_of(result)) in keys for result in receipt.results)


def _locked(name: str) -> IO[str] | None:
    """None if there is no cache, or if the same command is running now."""
    if (folder := cache_folder("unfinished")) is None:
        return None
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        file = stack.enter_context(open(folder / name, "a+", errors="replace"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.seek(0)
        stack.pop_all()
        return file
    return None
