"""`run --policy`: measures what a policy requires and a folder of receipts lacks, then rules as `verify` does."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console

from epgate.harness.admission import judging
from epgate.harness.admission.policy_file import read_policy
from epgate.harness.admission.receipt_files import ReceiptFiles, read_receipts
from epgate.harness.admission.remedy import Remedies
from epgate.harness.admission.shortfall import Attempts, Shortfall
from epgate.harness.admission.trusted_key import trusted_signer
from epgate.harness.errors import CannotMeasure, Exit, UsageError
from epgate.harness.inputs.project import make_request
from epgate.harness.ranks import launched
from epgate.harness.ranks.cluster import Cluster
from epgate.harness.run.interrupts import Interrupts, one_interrupt
from epgate.harness.run.planner import Planner
from epgate.harness.run.request import OPTIONS, Request
from epgate.harness.run.runner import check_junit, run_session, show_remarks
from epgate.harness.run.session import Narrowing, Report, Session, make_folder
from epgate.harness.run.signing import KEY_VARIABLE, Signing, scrubbed_environment
from epgate.harness.views.junit import write_decision
from epgate.harness.views.ruling import Ruling
from epgate.harness.views.text import COLOURS, count, one_line, quoted, say
from epgate.receipts.decision import Decision
from epgate.receipts.waivers import excuses

# The options that say how to measure. Every other one says what, and that is the policy's to say.
_HOW = ("seed", "soak", "timeout", "compile_timeout", "shrink", "out", "key", "fail_fast")
NOTHING_TO_MEASURE = "Nothing is left to measure."


def request_beside_policy(given: dict[str, Any]) -> Request:
    """The options that hold for every run of a policy, from the user and then from the project."""
    if clashing := [name for name, value in given.items() if name not in _HOW and value not in (None, [], {})]:
        flags = ", ".join(f"--{OPTIONS[name].metadata['flag']}" for name in clashing)
        raise UsageError(f"With --policy, the policy says what to measure. Leave out {flags}.")
    request = make_request(**given)
    return Request(**{name: getattr(request, name) for name in _HOW})


class PolicyRun:
    def __init__(self, policy: Path, request: Request, console: Console, root: Path | None = None) -> None:
        self._policy, self._request, self._console, self._root = read_policy(policy), request, console, root
        self._remedies = Remedies(self._policy, [request.out], root)
        self._cluster: Cluster | None = None
        self._reports: list[Report] = []

    def run(self, junit: Path | None = None) -> Report:
        """The verdict and the exit code are the ruling's. The receipts are those that this run made."""
        check_junit(junit)
        code = Exit.USAGE
        with one_interrupt() as interrupts:
            try:
                files, decision = self._start()
                code = Exit.INTERNAL
                with suppress(KeyboardInterrupt):
                    self._fill(files, decision, interrupts)
                    interrupts.winding_down = True
                if self._reports:
                    files = self._read()
                    decision = judging.decide(self._policy, files, self._root)
                    say(self._console, "")
                # What a finished run left unmeasured, another would leave too.
                again = self._remedies.policy_run if interrupts.received else lambda: None
                Ruling(decision, self._remedies.commands, len(files.opened), again).show(self._console)
                report = self._report(decision, interrupts.received)
                code = Exit(report.exit_code)
                if junit:
                    self._write_junit(decision, junit)
                return report
            except KeyboardInterrupt:
                raise CannotMeasure("the run was interrupted") from None
            finally:
                interrupts.winding_down = True
                self._release(code, interrupts.received)

    def planners(self) -> Iterator[tuple[Planner, Narrowing]]:
        """Of the runs that `run` would begin with. Requirements that overlap are each planned in full."""
        for assessment in judging.decide(self._policy, self._read(), self._root).assessments:
            for shortfall in Attempts().shortfalls(assessment):
                request, spec = shortfall.request(self._remedies, self._request)
                yield Planner(request, [spec]), shortfall.narrow

    @functools.cached_property
    def _signing(self) -> Signing:
        signing = trusted_signer(self._policy, self._request.key)
        self._remedies = replace(self._remedies, key=self._request.key and signing.source)
        return signing

    def _start(self) -> tuple[ReceiptFiles, Decision]:
        """Whatever is wrong with the policy, the key or the folder is refused here, before any rank starts."""
        files = self._read()
        decision = judging.decide(self._policy, files, self._root)
        missing = any(assessment.gaps for assessment in decision.assessments)
        if missing or self._request.key is not None or KEY_VARIABLE in os.environ:
            _ = self._signing
        if missing:
            make_folder(self._request.out)
        return files, decision

    def _read(self) -> ReceiptFiles:
        folders = [self._request.out] if os.path.lexists(self._request.out) else []
        return read_receipts(folders, list(self._policy.trusted.values()), lean=True)

    def _fill(self, files: ReceiptFiles, decision: Decision, interrupts: Interrupts) -> None:
        if not any(assessment.gaps for assessment in decision.assessments):
            say(self._console, NOTHING_TO_MEASURE)
            return
        if self._request.fail_fast and decision.verdict == "failed":
            return
        for shortfall, attempts in self._shortfalls(files, decision):
            request, spec = shortfall.request(self._remedies, self._request)
            waived = functools.partial(excuses, shortfall.assessment.requirement, now=datetime.now(UTC))
            try:
                session = Session(request, self._hosts(), self._signing, [spec])
                ending = run_session(session, self._console, interrupts, shortfall.narrow, waived)
            except UsageError as error:  # the other requirements may still be met, and the ruling lists this one
                say(self._console, one_line(f"Cannot measure {spec.given} as the policy requires:"), COLOURS["failed"])
                say(self._console, quoted(str(error), "  "))
            else:
                self._reports.append(report := ending.report)
                attempts.runs.add(session.run)
                files.opened |= read_receipts(report.paths, list(self._policy.trusted.values()), lean=True).opened
                if report.paths:
                    say(self._console, one_line(f"{count(len(report.paths), 'new receipt')} in {request.out}"))
                show_remarks(ending, self._console)
                if ending.stopped or report.unsaved or any(measured.halted for measured in session.measurements):
                    return
            interrupts.winding_down = False
            if interrupts.received:
                return

    def _shortfalls(self, files: ReceiptFiles, decision: Decision) -> Iterator[tuple[Shortfall, Attempts]]:
        """Each is found once the last has been measured, which may fill other gaps or show new ones.

        If new receipts do not add up with the old ones, as on another GPU, their own setting is measured in full.
        """
        for assessment in (found for found in decision.assessments if found.gaps):
            requirement, attempts = assessment.requirement, Attempts()
            while True:
                if self._reports:
                    evidence = judging.evidence_for(self._policy, requirement.rule, files, self._root)
                    assessment = judging.find(requirement, evidence, attempts.runs)
                if (shortfall := next(attempts.shortfalls(assessment), None)) is None:
                    break
                yield shortfall, attempts

    def _hosts(self) -> Cluster:
        self._cluster = self._cluster or Cluster(self._signing.child_environment(), launched.world() or 1)
        return self._cluster

    def _release(self, code: Exit, interrupted: bool) -> None:
        """Under torchrun the other processes wait for the exit code, even where nothing was measured."""
        if (size := launched.world()) and self._cluster is None and code != Exit.USAGE and not interrupted:
            self._cluster = Cluster(scrubbed_environment(), size)
            with suppress(CannotMeasure):
                _ = self._cluster.nodes
        if self._cluster:
            self._cluster.close(code)

    def _report(self, decision: Decision, interrupted: bool) -> Report:
        unsaved = next((report for report in self._reports if report.unsaved), None)
        verdict = "failed" if unsaved and unsaved.verdict == "failed" else decision.verdict
        return Report(
            verdict,
            int(Exit[verdict.upper()]),
            tuple(receipt for report in self._reports for receipt in report.receipts),
            tuple(path for report in self._reports for path in report.paths),
            interrupted,
            unsaved.unsaved if unsaved else None,
        )

    def _write_junit(self, decision: Decision, path: Path) -> None:
        try:
            write_decision(decision, path)
        except UsageError as error:
            if decision.verdict != "failed":
                raise
            say(self._console, one_line(str(error)))  # the exit code stays the failure's
