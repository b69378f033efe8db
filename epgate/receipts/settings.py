"""Which receipts add up to one setting."""

from collections.abc import Sequence

from epgate.receipts.requirement import Evidence
from epgate.receipts.schema import Receipt


def adding_up(evidence: Sequence[Evidence]) -> list[list[Evidence]]:
    """Sets of receipts that may add up: they differ in world, seed and machine, but in nothing that is a mode."""
    alike: dict[object, dict[object, list[Evidence]]] = {}
    for item in evidence:
        subject, setting = item.receipt.subject, item.receipt.setting
        declared = (subject.kind, subject.reduction, repr(sorted(subject.limits.items())), frozenset(subject.features))
        # One process has no links, so its receipt may join those of any topology.
        links = (setting.topology, setting.backend) if setting.world > 1 else None
        # In format 1 only some receipts of a run tell that it took a share.
        geometry = (item.receipt.format == 1 and setting.whole_geometry) or setting.geometry
        sizes = geometry.model_copy(update={"experts": item.nominal_experts}) if item.nominal_experts else geometry
        variants = alike.setdefault((declared, sizes, setting.gpu, setting.recipe, setting.wire), {})
        variants.setdefault((links, id(subject.code)), []).append(item)
    groups = {}
    for variants in alike.values():
        for first in variants.values():
            group: list[Evidence] = []
            parts: dict[str, object] = {}
            for items in (first, *(other for other in variants.values() if other is not first)):
                own = _parts(items[0].receipt)
                if _agree(parts, own):
                    parts |= own
                    group += items
            groups[frozenset(map(id, group))] = sorted(group, key=lambda item: -item.receipt.setting.world)
    return list(groups.values())


def _agree(one: dict[str, object], other: dict[str, object]) -> bool:
    """A variable that one of them does not list was unset there, if it lists that variable's prefix."""
    for first, second in ((one, other), (other, one)):
        prefixes = tuple(name[:-1] for name in second if name.startswith("$") and name.endswith("*"))
        if any(
            second.get(name, None if name.startswith(prefixes) else value) != value for name, value in first.items()
        ):
            return False
    return True


def _parts(receipt: Receipt) -> dict[str, object]:
    setting = receipt.setting
    links: dict[str, object] = {"": (setting.topology, setting.backend)} if setting.world > 1 else {}
    code, parts = receipt.subject.code, links
    for library in code.libraries:
        parts[library.name] = {other.build for other in code.libraries if other.name == library.name}
    # Files from outside the checkout may not have been compared with anything here.
    parts |= {
        f"/{file.path}": file.sha256 for file in code.files if file.check == "always" and file.origin != "subject"
    }
    return parts | {f"${variable.name}": variable.value for variable in code.variables}
