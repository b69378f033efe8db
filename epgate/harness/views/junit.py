"""Receipts, or a ruling, as JUnit XML, for a CI system's test report."""

from collections.abc import Iterable
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from epgate.harness.errors import UsageError
from epgate.harness.provenance.privacy import scrub
from epgate.harness.views.assessment import routing_name, title
from epgate.harness.views.ruling import describe_waiver
from epgate.harness.views.text import inert
from epgate.receipts.coverage import describe_setting, describe_subject
from epgate.receipts.decision import Decision
from epgate.receipts.schema import Receipt


def write_junit(receipts: Iterable[Receipt], path: Path | str) -> None:
    """Writes a suite for each receipt and a case for each mode. Not measured is an error, as a skip looks green."""
    top = Element("testsuites", name="epgate")
    for receipt in receipts:
        name = _clean(f"{describe_subject(receipt)}, world {receipt.setting.world}")
        suite = SubElement(top, "testsuite", name=name, timestamp=receipt.created.isoformat(timespec="seconds"))
        properties = SubElement(suite, "properties")
        for key, value in (("setting", describe_setting(receipt)), ("seed", str(receipt.seed))):
            SubElement(properties, "property", name=key, value=_clean(value))
        for result in receipt.results:
            case = SubElement(suite, "testcase", classname=name, name=_clean(f"{result.gate}[{result.routing}]"))
            if (reason := receipt.explain(result)) is not None:
                outcome = receipt.outcome(result)
                tag, prefix = ("failure", "") if outcome == "failed" else ("error", "not measured: ")
                problem = SubElement(case, tag, type=outcome, message=prefix + _clean(reason).partition("\n")[0])
                problem.text = _clean(reason + (f"\n\nRerun: {result.rerun}" if result.rerun else ""))
    _write(top, path)


def write_decision(decision: Decision, path: Path | str) -> None:
    """Writes a suite for each requirement and a case for each required mode. Only a waived failure is a skip."""
    top = Element("testsuites", name="epgate")
    for assessment in decision.assessments:
        suite = SubElement(top, "testsuite", name=_clean(title(assessment)))
        for world, mode in assessment.passed:
            _case(suite, f"world {world}: {mode.gate}[{routing_name(assessment, mode.routing)}]")
        for tag, failures in (("failure", assessment.failures), ("skipped", assessment.waived)):
            for failure in failures:
                result, waiver = failure.result, failure.waiver if tag == "skipped" else None
                why = (f"waived: {describe_waiver(waiver)}\n" if waiver else "") + (result.reason or "")
                _case(suite, f"world {failure.receipt.setting.world}: {result.gate}[{result.routing}]", tag, why)
        for gap in assessment.gaps:
            name = f"{gap.mode.gate}[{routing_name(assessment, gap.mode.routing)}]" if gap.mode else "every mode"
            _case(suite, f"world {gap.world}: {name}" if gap.world else name, "error", f"not measured: {gap.why}")
        for objection in assessment.objections:
            _case(suite, "declaration", "error", objection)
    for file, why in decision.rejected:
        _case(SubElement(top, "testsuite", name="receipts"), file, "failure", why)
    _write(top, path)


def _case(suite: Element, name: str, tag: str | None = None, why: str = "") -> None:
    case = SubElement(suite, "testcase", classname=suite.get("name", ""), name=_clean(name))
    if tag:
        SubElement(case, tag, message=_clean(why).partition("\n")[0]).text = _clean(why)


def _write(top: Element, path: Path | str) -> None:
    for element in (top, *top):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
            element.set(attribute, str(len(element.findall(f".//{tag}"))))
    indent(top)
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        ElementTree(top).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise UsageError(f"Cannot write the JUnit file {path}: {error.strerror}.") from None


def _clean(text: str) -> str:
    return inert(scrub(text))
