"""What a run is asked to do."""

import json
import math
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epgate.harness.errors import UsageError

MAX_WORLD = 64
DEFAULT_TOKENS = 24
DEFAULT_TIMEOUT = 60.0
DEFAULT_OUT = Path(".epgate", "receipts")


@dataclass(frozen=True)
class Request:
    """Each field is the option of `epgate run` that has its name. Empty sequences mean the defaults."""

    subjects: Sequence[str] = ()
    worlds: Sequence[int] = ()
    gates: Sequence[str] = ()
    routings: Sequence[str] = ()
    model: str | None = None
    device: str = "cpu"
    tokens: int = DEFAULT_TOKENS
    options: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    soak: int = 0
    timeout: float = DEFAULT_TIMEOUT
    shrink: float = 10.0
    out: Path = DEFAULT_OUT
    key: str | None = None

    def __post_init__(self) -> None:
        for world in self.worlds:
            if not 1 <= world <= MAX_WORLD:
                raise UsageError(f"--world {world} is not from 1 to {MAX_WORLD}.")
        if self.device not in ("cpu", "cuda"):
            raise UsageError(f"--device {self.device!r} is neither cpu nor cuda.")
        if not (math.isfinite(self.timeout) and self.timeout > 0):
            raise UsageError(f"--timeout {self.timeout} is not a positive number of seconds.")
        for name, least in (("tokens", 1), ("soak", 0), ("shrink", 0)):
            if not getattr(self, name) >= least:
                raise UsageError(f"--{name} {getattr(self, name)} is below {least}.")

    def command(self, subject: str, worlds: Sequence[int], gate: str, routing: str) -> str:
        """The command that measures one mode of this request again."""
        words = ["run", "--subject", subject, *(word for world in worlds for word in ("--world", str(world)))]
        words += ["--gate", gate, "--routing", routing]
        for name in ("model", "device", "tokens", "seed", "soak", "timeout"):
            if getattr(self, name) != getattr(Request, name):
                words += [f"--{name}", str(getattr(self, name))]
        for name, value in self.options.items():
            words += ["--option", f"{name}={json.dumps(value)}"]
        return command_line(words)


def command_line(words: Iterable[str]) -> str:
    """These arguments after the program's name, as the user ran it."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("run_gates.py") else ["epgate"]
    return shlex.join([*program, *words])
