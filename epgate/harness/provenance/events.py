"""What a rank's tracer tells the supervisor. An event is a list of strings that begins with its kind.

| Event | Says that the subject |
|---|---|
| `module` and `file`, as `Use` | Imported, read or mapped this file, with its digest at that moment |
| `library`, as `LibraryUse` | Used a file of this library, with the library's digest at that moment |
| `began NANOSECONDS` | Ran in a rank that began then |
| `made PATH` | Wrote this file |
| `present PATH`, `missing PATH` | Asked whether a file exists |
| `unfound PATH SUFFIX` | Had a program look for this file, or with a suffix for such files in this missing folder |
| `shelf FOLDER` | Listed a folder of data in an installed library |
| `listed FOLDER` | Listed a folder |
| `searched FOLDER` | Listed it to find the metadata of installed packages |
| `matched FOLDER PATTERN` | Asked for the names in a folder that match a pattern |
| `relative PATH NAME` | Asked about this file or folder by a name relative to the run's working directory |
| `link PATH` | Asked where this symbolic link points |
| `lookup FOLDER NAME` | Imported a name; FOLDER is empty at top level |
| `sought NAME` | Used a library that looked for this module, and did not import it |
| `failed NAME [own]` | Began to import this module, itself or through a library, and that raised |
| `outdated NAME` | Used this module, which was loaded before it from bytecode that is not its source's |
| `version NAME` | Read this library's metadata |
| `values PATH MODULE JSON` | Had data with these digests in this module, at one time |
| `started PATH` | Ran this program |
| `variable NAME [VALUE]` | Asked for a variable, with its recorded value when the run began |
| `assigned NAME [VALUE]` | Was given this value by the harness, or set it itself |
| `location NAME PATH` | Asked for a variable that holds this path |
| `unbound REASON NAME` | Used something that no receipt binds |
"""

import time
from enum import StrEnum
from typing import NamedTuple

_CLOCK_TICK_NS = 20 * 10**6  # files are stamped by a coarser clock than `time_ns`


class Journal:
    """A rank's events, each told once."""

    def __init__(self) -> None:
        self.began = time.time_ns() - _CLOCK_TICK_NS
        self._seen: set[tuple[str, ...]] = set()
        self._new: list[list[str]] = []

    def note(self, *event: str) -> None:
        if event not in self._seen:
            self._seen.add(event)
            self._new.append(list(map(str, event)))

    def take(self) -> list[list[str]]:
        new, self._new = self._new, []
        return new


class Mark(StrEnum):
    MAPPED = "mapped"  # a shared object
    PROGRAM = "program"  # read by a program that the subject started
    DEPENDENCY = "dependency"  # a build tool asked whether it had changed
    INSTALLED = "installed"  # in an installed package, whose record does not list it
    ON_PATH = "on-path"  # a module that the environment's import path provided
    BEHIND_PATH = "behind-path"  # one that the environment's import path could have provided first


class Use(NamedTuple):
    kind: str
    path: str
    sha256: str  # empty if the file changed before it could be read
    module: str = ""
    marks: str = ""
    changed_ns: str = "0"  # when it had last been written
    image_sha256: str = ""
    relative: str = ""  # the path by which it was opened, if that was relative to the run's working directory

    def has(self, mark: Mark) -> bool:
        return mark in self.marks.split()


class LibraryUse(NamedTuple):
    kind: str
    path: str
    sha256: str
    name: str
    version: str
    module: str = ""
    marks: str = ""


class LeftOut(StrEnum):
    """Each is shown to the user, before the names of the things."""

    HARNESS = "libraries that the harness and packaging stand on"
    SYSTEM = "files of the operating system, Python and the compilers"
    WRITTEN = "files that a run wrote"
    COMPILED = "compilers' caches and intermediate files"
    INCIDENTAL = "variables of the launcher, of locations and of logging"
    SECRET = "variables that hold secrets"
    WHOLE_ENVIRONMENT = "other variables taken from a copy of the environment, in"
    PROGRAMS = "other variables read by the programs that it started"
    UNTRACED = "what these programs read"
    NATIVE = "files and variables read by native code and by programs, for want of"
    NETWORK = "what it received over"
    LISTED = "other names in the folders that it listed"
    PROBED = "whether these files exist"
    NOT_IMPORTED = "modules that its source names and that no case imported"
    START_UP = "what Python ran at start-up"
    VALUES = "values in its modules that change as it runs, or may differ between processes"
    VERSIONS = "libraries of which it read only the metadata"
    AUTOTUNED = "the configurations that an autotuner did not choose, in"
    TRAINER = "what a trainer changes"
    UNSEEN = "files that were not opened, but only looked for by"
