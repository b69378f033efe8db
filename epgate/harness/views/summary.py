"""What `inspect` shows, whatever the format."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from epgate.gates.core.catalogue import GATES, modes
from epgate.harness.admission.receipt_files import ReceiptFiles
from epgate.harness.views.text import WORDS, count
from epgate.receipts.coverage import Cell, Where, describe_subject, merge, versions
from epgate.receipts.schema import Receipt, Verdict, worst

UNCHECKED = "Signatures were NOT checked: anyone could have written these files. Only `epgate verify` admits."
CHECKED = "Signatures were checked. That is not admission: only `epgate verify` compares with the policy and the code."
NOT_RUN = "not run"
_ORDER = {name: at for at, name in enumerate(dict.fromkeys(gate.name for gate in GATES))}


@dataclass(frozen=True)
class ModeVerdict:
    """The verdict of one mode at one world."""

    world: int
    gate: str
    routing: str
    verdict: Verdict
    cell: Cell | None  # None: it applies to the subject, and no receipt mentions it

    @property
    def reason(self) -> str | None:
        return self.cell.reason if self.cell else NOT_RUN


@dataclass(frozen=True)
class ProblemGroup:
    """Modes that failed, or were not measured, for one reason."""

    verdict: Verdict
    where: str
    reason: str
    rerun: str | None


@dataclass(frozen=True)
class Matrix:
    """One version of one subject in one setting: gates down, worlds across."""

    subject: str
    setting: str
    receipts: list[Receipt]
    lines: list[ModeVerdict]

    @property
    def worlds(self) -> list[int]:
        return sorted({line.world for line in self.lines})

    @property
    def verdict(self) -> Verdict:
        return worst(line.verdict for line in self.lines)

    def rows(self) -> dict[str, list[tuple[Verdict | None, str]]]:
        """For each gate, a verdict and its words at each world."""
        boxes: dict[str, dict[int, list[Verdict]]] = {}
        for line in self.lines:
            boxes.setdefault(line.gate, {}).setdefault(line.world, []).append(line.verdict)
        return {gate: [_box(row.get(world, [])) for world in self.worlds] for gate, row in boxes.items()}

    def problems(self) -> list[ProblemGroup]:
        groups: dict[tuple[Verdict, int, str, str], list[ModeVerdict]] = {}
        for line in self.lines:
            if line.verdict != "passed":
                gate = line.gate if line.verdict == "failed" else ""
                groups.setdefault((line.verdict, line.world, gate, line.reason or ""), []).append(line)
        found = []
        for (verdict, world, gate, reason), lines in sorted(groups.items(), key=lambda item: item[0][:2]):
            what = count(len(lines), "mode") + " of " + ", ".join(dict.fromkeys(line.gate for line in lines))
            if gate:
                what = f"{gate}, routing {', '.join(line.routing for line in lines)}"
            rerun = lines[0].cell.result.rerun if gate and lines[0].cell else None
            found.append(ProblemGroup(verdict, f"world {world}, {what}", reason, rerun))
        return found

    def facts(self) -> list[tuple[str, str]]:
        subject, code = self.receipts[-1].subject, self.receipts[-1].subject.code
        declared = [subject.kind or "not loaded", f"reduction {subject.reduction}", *subject.features]
        files = {file.path for receipt in self.receipts for file in receipt.subject.code.files}
        more = f" and {count(len(files) - 1, 'more file')}" if len(files) > 1 else ""
        first, last = (f"{r.created:%Y-%m-%d %H:%M %Z}" for r in (self.receipts[0], self.receipts[-1]))
        facts = {
            "Declares": declared,
            "Limits": [f"{name} = {value}" for name, value in subject.limits.items()],
            "Code": [f"{code.files[0].path} ({code.files[0].sha256[:12]}){more}"],
            "Libraries": [f"{lib.name} {lib.version}" for r in self.receipts for lib in r.subject.code.libraries],
            "Commit": [f"{r.git.commit[:12]}{' (dirty)' if r.git.dirty else ''}" for r in self.receipts if r.git],
            "Software": [_software(receipt) for receipt in self.receipts],
            "Suite": [self.receipts[0].suite[:12]],
            "Measured": [first if first == last else f"{first} to {last}"],
            "Notes": [note for r in self.receipts for result in r.results for note in result.notes],
        }
        return [(name, "; ".join(dict.fromkeys(values))) for name, values in facts.items() if values]


@dataclass(frozen=True)
class Summary:
    receipt_files: ReceiptFiles
    matrices: list[Matrix]

    @property
    def caveat(self) -> str:
        return CHECKED if self.receipt_files.checked else UNCHECKED

    @property
    def totals(self) -> dict[Verdict, int]:
        found = Counter(line.verdict for matrix in self.matrices for line in matrix.lines)
        return {verdict: found[verdict] for verdict in WORDS}

    @property
    def headline(self) -> str:
        totals = ", ".join(f"{number:,} {WORDS[verdict].lower()}" for verdict, number in self.totals.items())
        rejected = (
            f"; {count(len(self.receipt_files.rejected), 'file')} rejected" if self.receipt_files.rejected else ""
        )
        return f"{count(len(self.receipt_files.opened), 'receipt')}. Modes: {totals}{rejected}."

    def as_json(self) -> dict[str, Any]:
        return {
            "signatures_checked": self.receipt_files.checked,
            "caveat": self.caveat,
            "totals": self.totals,
            "coverage": [
                {
                    "subject": matrix.subject,
                    "code_sha256": matrix.receipts[0].subject.code.files[0].sha256,
                    "setting": matrix.setting,
                    "world": line.world,
                    "gate": line.gate,
                    "routing": line.routing,
                    "verdict": line.verdict,
                    "reason": line.reason,
                }
                for matrix in self.matrices
                for line in matrix.lines
            ],
            "receipts": [
                {"file": file, "signed_by": item.signer, **item.receipt.model_dump(mode="json")}
                for file, item in self.receipt_files.opened.items()
            ],
            "rejected": [{"file": file, "reason": reason} for file, reason in self.receipt_files.rejected],
        }


def summarise(receipt_files: ReceiptFiles) -> Summary:
    matrices = []
    for receipts in versions(receipt_files.receipts):
        settings: dict[str, dict[Where, Cell]] = {}
        for where, cell in merge(receipts).items():
            settings.setdefault(where.setting, {})[where] = cell
        for setting, cells in settings.items():
            used = sorted({id(c.receipt): c.receipt for c in cells.values()}.values(), key=lambda r: r.created)
            matrices.append(Matrix(describe_subject(used[0]), setting, used, _lines(cells, used[-1])))
    return Summary(receipt_files, matrices)


def _lines(cells: dict[Where, Cell], receipt: Receipt) -> list[ModeVerdict]:
    """Every mode's verdict, including those that a narrowed run left out, so that a part does not look whole."""
    lines = {
        (where.world, where.gate, where.routing): ModeVerdict(
            where.world, where.gate, cell.result.routing, cell.verdict, cell
        )
        for where, cell in cells.items()
    }
    subject, worlds = receipt.subject, {where.world for where in cells}
    applicable = modes(subject.kind or "", subject.limits, subject.features, receipt.setting.device)
    if any(not mode.on_ranks for mode in applicable):
        ranked = {mode.gate.name for mode in applicable if mode.on_ranks}
        worlds = {where.world for where in cells if where.gate in ranked}
    for mode in applicable:
        for world in worlds - {*mode.not_at} if mode.on_ranks else {where.world for where in cells} & {1}:
            key = (world, mode.gate.name, mode.routing)
            lines.setdefault(key, ModeVerdict(*key, "not_measured", None))
    return sorted(lines.values(), key=lambda line: (_ORDER.get(line.gate, len(_ORDER)), line.gate, line.world))


def _box(verdicts: list[Verdict]) -> tuple[Verdict | None, str]:
    if not verdicts:
        return None, "-"
    verdict = worst(verdicts)
    return verdict, f"{WORDS[verdict]} {verdicts.count(verdict)}/{len(verdicts)}"


def _software(receipt: Receipt) -> str:
    found = receipt.environment
    parts = {"torch": found.torch, "CUDA": found.cuda, "driver": found.driver, "epgate": found.epgate}
    return ", ".join(f"{name} {version}" for name, version in parts.items() if version)
