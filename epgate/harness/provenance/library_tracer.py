"""Runs in a rank, and notes the installed libraries that the subject uses."""

import os
import re
import sys
import time
from contextlib import suppress

from epgate.harness.provenance.attribution import Attribution, first_outside_stdlib, package_of
from epgate.harness.provenance.events import Journal, LeftOut, Mark
from epgate.harness.provenance.libraries import Installation, Installations, is_metadata

# What the harness and torch stand on. Any other library is bound, even if something imported it before the subject.
_FOUNDATIONS = {
    *("torch", "torchgen", "functorch", "numpy", "sympy", "mpmath", "networkx", "filelock", "fsspec", "jinja2"),
    *("typing_extensions", "typing_inspection", "annotated_types", "pydantic", "pydantic_core"),
    *("psutil", "rich", "safetensors", "tqdm", "cryptography"),
}
# Every environment has its own version of these, and they compute nothing.
_PACKAGING = {"setuptools", "_distutils_hack", "pkg_resources", "packaging", "pip", "wheel"}


class LibraryTracer:
    def __init__(self, journal: Journal, who: Attribution) -> None:
        self._journal, self._who = journal, who
        self._foundations = (_FOUNDATIONS & sys.modules.keys()) | _PACKAGING
        self._import_path = {os.path.realpath(entry) for entry in sys.path}
        self._installations = Installations()
        self._digests: dict[Installation, tuple[int, str]] = {}  # when each one's was taken, and what it was
        self._told: set[tuple[object, ...]] = set()

    def use(self, path: str, module: str, marks: tuple[Mark, ...]) -> bool:
        """False for a file that no library's record lists, which the caller must bind on its own."""
        if (zipped := re.match(r".*\.(egg|zip|whl)(?=/)", path)) and os.path.isfile(zipped[0]):
            path = zipped[0]
        package = package_of(path) or path
        if (top := os.path.basename(package).split(".")[0]) in self._foundations:
            self._journal.note("unbound", LeftOut.HARNESS, top)
            return True
        if is_metadata(path):
            if path.endswith("/METADATA") and first_outside_stdlib() in self._who.read:
                self._journal.note("version", os.path.basename(os.path.dirname(path)).partition("-")[0])
            return True
        self._who.packages.add(package)
        if (library := self._installations.owner(path)) is None:
            return False
        if module.partition(".")[0] != top and not path.endswith(".egg"):
            module = ""  # an alias, or a file that was loaded by its path
        taken, digest = self._digests.get(library, (0, ""))
        with suppress(OSError):
            if os.stat(path).st_ctime_ns >= taken:  # for the first time, or it was installed again since
                taken, digest = self._digests[library] = time.time_ns(), library.digest()
        # Any one module of a package tells which copy an import finds.
        key = (package, library, digest, bool(module), Mark.MAPPED in marks and path)
        if digest and key not in self._told:
            self._told.add(key)
            marks += (Mark.ON_PATH,) * (os.path.realpath(library.site) in self._import_path)
            self._journal.note("library", path, digest, library.name, library.version, module, " ".join(marks))
        return True
