"""What `inspect` shows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from epgate.harness.admission.receipt_files import ReceiptFiles
from epgate.harness.review.coverage import Version
from epgate.harness.views import coverage
from epgate.harness.views.document import Banner, Block, Code, Heading, Item, Paragraph, Tag
from epgate.harness.views.modes import STATES, grouped, tags, worst_state
from epgate.harness.views.ruling import Ruling
from epgate.harness.views.text import WORDS, count, listed

UNCHECKED = "Signatures were NOT checked: anyone could have written these files. Only `epgate verify` admits."
CHECKED = "Signatures were checked. That is not admission: only `epgate verify` compares with the policy and the code."


def document(files: ReceiptFiles, versions: Sequence[Version], ruling: Ruling | str | None) -> Iterator[Block]:
    """`ruling` is the policy's, or why it could not be had."""
    if isinstance(ruling, Ruling):
        yield from ruling.verdict_blocks()
        yield Heading(["What the policy requires"])
        yield from ruling.requirement_blocks(messages=False)
        yield Heading(["Coverage"])
        yield Paragraph([f"Found {_totals(files, versions)}."], quiet=True)
    else:
        states = [mode.state for version in versions if not version.stale for mode in version.modes]
        state = "failed" if files.rejected else worst_state(states)
        yield Banner(f"{STATES[state].upper()}: {_totals(files, versions)}.", state)
        yield from caveats(files.checked, ruling)
        yield from rejected(files.rejected)
    subjects = grouped(versions, lambda version: version.subject)
    for members in sorted(subjects, key=lambda members: min(map(coverage.urgency, members))):
        for at, version in enumerate(members):
            yield from coverage.section(version, _label(version, len(members) - at, len(members)))


def caveats(checked: bool, no_ruling: str | None) -> Iterator[Block]:
    before, command, after = (CHECKED if checked else UNCHECKED).split("`")
    yield Paragraph([before, Code(command), after], quiet=True)
    if no_ruling:
        yield Paragraph(["The policy gave only its keys. For its ruling, give ", Code("--root"), ". ", no_ruling], True)


def rejected(files: Sequence[tuple[str, str]]) -> Iterator[Block]:
    for members in grouped(files, lambda file: file[1]):
        yield Item([Tag("REJECTED", "failed"), " ", Code(listed((file for file, _ in members), 5))], members[0][1])


def _totals(files: ReceiptFiles, versions: Sequence[Version]) -> str:
    counted = [version for version in versions if not version.stale]
    found = [tag.text for tag in tags(mode.state for version in counted for mode in version.modes)]
    stale = sum(len(version.receipts) for version in versions if version.stale)
    parts = [f"{count(len(files.rejected), 'file')} rejected"] * bool(files.rejected)
    if found:
        parts.append(f"{listed(found)}, in {count(len(files.opened) - stale, 'receipt')}")
    parts += [count(stale, "stale receipt")] * bool(stale)
    return "; ".join(parts) or "no receipts"


def _label(version: Version, number: int, of: int) -> str:
    """What tells versions of one subject apart."""
    if of == 1:
        return ""
    parts = [f"version {number} of {of}", coverage.commit(version.receipts), coverage.measured(version.receipts[-1:])]
    return ", ".join(filter(None, parts))


def as_json(files: ReceiptFiles, versions: Sequence[Version], ruling: Ruling | str | None) -> dict[str, Any]:
    totals = Counter(mode.verdict for version in versions for mode in version.modes)
    return {
        "signatures_checked": files.checked,
        "caveat": CHECKED if files.checked else UNCHECKED,
        "totals": {verdict: totals[verdict] for verdict in WORDS},
        "coverage": [
            {
                **vars(mode.where),
                "code_sha256": version.receipts[0].subject.code.files[0].sha256,
                "routing": mode.routing,
                "verdict": mode.verdict,
                "state": mode.state,
                "reason": mode.cell.reason if mode.cell else "not run",
                "stale": version.stale,
            }
            for version in versions
            for mode in version.modes
        ],
        "receipts": [
            {"file": file, "signed_by": item.signer, **item.receipt.model_dump(mode="json")}
            for file, item in files.opened.items()
        ],
        "rejected": [{"file": file, "reason": reason} for file, reason in files.rejected],
        "ruling": ruling.as_json() if isinstance(ruling, Ruling) else None,
    }
