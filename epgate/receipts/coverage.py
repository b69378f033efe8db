"""Many receipts merged mode by mode, for reading and for comparing. It decides nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from epgate.receipts.requirement import routing_of
from epgate.receipts.schema import Form, Receipt, Result, Verdict

_STRENGTH: dict[Verdict, int] = {"not_measured": 0, "passed": 1, "failed": 2}


@dataclass
class Cell:
    """One mode. A failure beside a pass is a failure; a pass beside a skip is a pass."""

    receipt: Receipt  # the one that decides the verdict
    result: Result
    outputs: dict[int, set[str]] = field(default_factory=dict)  # seed -> digests

    @property
    def verdict(self) -> Verdict:
        return self.receipt.outcome(self.result)

    @property
    def reason(self) -> str | None:
        return self.receipt.explain(self.result)


@dataclass(frozen=True, order=True)
class Where:
    subject: str
    setting: str
    world: int
    gate: str
    routing: str


def describe_subject(receipt: Receipt) -> str:
    options = ", ".join(f"{name}={value}" for name, value in sorted(receipt.subject.options.items()))
    return f"{receipt.subject.name} ({options})" if options else receipt.subject.name


def describe_setting(receipt: Receipt) -> str:
    """Every part of the setting but the world."""
    setting, size = receipt.setting, receipt.setting.geometry
    parts = [
        setting.device,
        setting.gpu,
        setting.topology,
        f"{setting.nodes} nodes" if setting.nodes > 1 else None,
        setting.backend if setting.backend != "none" else None,
        f"H={size.hidden} E={size.experts} K={size.top_k} I={size.intermediate} T={size.max_tokens}",
        describe_form(size.form, size.format),
        setting.wire,
        setting.recipe and str(setting.recipe),
        setting.capture and f"capture {setting.capture.name}",
    ]
    return ", ".join(part for part in parts if part)


def describe_form(form: Form, format: str) -> str:
    """Empty for plain SwiGLU in BF16."""
    return " ".join([str(form)] * (form != Form()) + [f"in {format}"] * (format != "bf16"))


def describe_size(receipt: Receipt) -> str:
    size = receipt.setting.geometry
    tokens = f"{size.max_tokens} token{'s' * (size.max_tokens > 1)}"
    return f"{tokens} a rank, H={size.hidden} E={size.experts} K={size.top_k} I={size.intermediate}"


def merge(receipts: Iterable[Receipt]) -> dict[Where, Cell]:
    cells: dict[Where, Cell] = {}
    for receipt in sorted(receipts, key=lambda receipt: receipt.created):
        subject, setting = describe_subject(receipt), describe_setting(receipt)
        for result in receipt.results:
            where = Where(subject, setting, receipt.setting.world, result.gate, routing_of(result))
            cell = cells.setdefault(where, Cell(receipt, result))
            if _STRENGTH[receipt.outcome(result)] >= _STRENGTH[cell.verdict]:
                cell.receipt, cell.result = receipt, result
            if result.output_sha256 and receipt.outcome(result) != "not_measured":
                cell.outputs.setdefault(receipt.seed, set()).add(result.output_sha256)
    return cells


def versions(receipts: Iterable[Receipt]) -> list[list[Receipt]]:
    """The receipts sorted into versions of each subject's code, so that an old pass is not shown as a new one's."""
    groups: list[tuple[dict[object, object], list[Receipt]]] = []
    for receipt in sorted(receipts, key=lambda receipt: receipt.created):
        code = receipt.subject.code
        own: dict[object, object] = {"subject": describe_subject(receipt), "suite": receipt.suite}
        own |= {(file.origin, file.path): file.sha256 for file in code.files if file.check != "guard"}
        own |= {("library", library.name): library.sha256 for library in code.libraries}
        # A file that only some runs imported does not make another version.
        for known, members in groups:
            if all(known.get(name, value) == value for name, value in own.items()):
                known.update(own)
                members.append(receipt)
                break
        else:
            groups.append((own, [receipt]))
    return sorted((members for _, members in groups), key=lambda members: describe_subject(members[0]))
