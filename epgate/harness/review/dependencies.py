"""Which of the files, libraries and variables that two versions of a subject ran with differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from epgate.receipts.schema import Receipt

_SOFTWARE = {"torch": "torch", "cuda": "CUDA", "driver": "driver", "python": "Python"}


@dataclass(frozen=True)
class DependencyChange:
    what: str  # "file", "library", "software", "variable" or "suite"
    name: str
    old: str | None  # None: not used
    new: str | None


def dependency_changes(before: Sequence[Receipt], after: Sequence[Receipt]) -> Iterator[DependencyChange]:
    old, new = _used(before), _used(after)
    order = ("file", "library", "software", "variable", "suite")
    for key in sorted(old | new, key=lambda key: order.index(key[0])):
        if old.get(key) != new.get(key):
            was, now = (_shown(side.get(key, set())) for side in (old, new))
            yield DependencyChange(*key[:2], was, now)


def _used(receipts: Sequence[Receipt]) -> dict[tuple[str, str, str], set[tuple[str, str]]]:
    """By sort, name and origin: each version and digest that was seen."""
    found: dict[tuple[str, str, str], set[tuple[str, str]]] = {}
    for receipt in receipts:
        code = receipt.subject.code
        for what, name, origin, version, digest in (
            # A shared object that each machine builds for itself differs by its folder alone.
            *(("file", file.path, file.origin, "", file.image_sha256 or file.sha256) for file in code.files),
            *(("library", library.name, "", library.version, library.sha256) for library in code.libraries),
            *(("software", name, "", getattr(receipt.environment, key), "") for key, name in _SOFTWARE.items()),
            *(("variable", variable.name, "", variable.value, "") for variable in code.variables),
            ("suite", "epgate's gates", "", "", receipt.suite),
        ):
            if version is not None:
                found.setdefault((what, name, origin), set()).add((version, digest))
    return found


def _shown(versions: set[tuple[str, str]]) -> str | None:
    words = (
        f"{version} ({digest[:8]})" if version and digest else version or digest[:8] for version, digest in versions
    )
    return " and ".join(sorted(words)) if versions else None
