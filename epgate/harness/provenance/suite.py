"""The version of the suite: a digest of all of epgate's code that decides a verdict."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from epgate.harness.provenance.digests import digest_of, sha256_of
from epgate.harness.provenance.places import PACKAGE

# Every other module is in the suite, so that a new one is covered until someone says why it need not be.
OUTSIDE = {
    "__*__.py": "the version number and the public names",
    "subjects/*": "a receipt binds the subject's own code",
    "receipts/*": "the verifier's own copy judges receipts",
    "harness/admission/*": "the verifier's own copy judges receipts",
    "harness/provenance/*": "it says what ran, and not how that fared",
    "harness/views/*": "it shows results",
    "harness/commands/*": "it makes a request, which a receipt records",
    "harness/api.py": "it makes a request, which a receipt records",
    "harness/cli.py": "it makes a request, which a receipt records",
    "harness/errors.py": "exit codes",
    "harness/inputs/project.py": "it makes a request, which a receipt records",
    "harness/identify/*": "it writes no receipt",
    "harness/pytest_*": "it makes a request, and shows results",
    "harness/review/*": "it compares receipts, and writes none",
    "harness/templates/*": "subjects for `init` to copy",
    "harness/selftest/*": "it writes no receipt",
}
INSIDE = ("subjects/declaration.py", "subjects/protocols.py", "subjects/drop_in/*", "receipts/verdict.py")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def suite_files() -> list[str]:
    names = sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py"))
    return [name for name in names if _matches(name, INSIDE) or not _matches(name, OUTSIDE)]


def suite_digest() -> str:
    return digest_of({name: sha256_of(PACKAGE / name) for name in suite_files()})
