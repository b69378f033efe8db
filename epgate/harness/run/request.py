"""What a run is asked to do. The command line, `[tool.epgate]`, the API and the plugin take their options from here."""

import json
import math
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, JsonValue

from epgate.harness.errors import UsageError
from epgate.receipts.policy import Whole

MAX_WORLD = 64
DEFAULT_TOKENS = 24
ALL_TOKENS = 2**31  # of a capture
_OF_THE_MODEL = "the model's, or each declared one"

T = TypeVar("T")
Many = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list | tuple | range) else [value])]
Name = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]


def _option(flag: str, metavar: str, text: str, default: Any = None, shown: str | None = None) -> Any:
    """A field with its command-line flag and help. `shown` describes a default that is no plain value."""
    shown = shown or (str(default) if default not in (None, [], {}) and default is not False else None)
    metadata = {"flag": flag, "metavar": metavar, "help": text, "default": shown}
    return field(
        default_factory=default.copy if isinstance(default, list | dict) else lambda: default, metadata=metadata
    )


@dataclass(frozen=True)
class Request:
    """The options of `epgate run`."""

    subjects: Many[Name] = _option("subject", "NAME|FILE.py:Class|module:Class", "What to measure.", [])
    worlds: Many[Whole] = _option("world", "N", f"Ranks, from 1 to {MAX_WORLD}.", [], "8 and 16")
    gates: Many[str] = _option("gate", "NAME", "Only these gates.", [])
    routings: Many[Name] = _option("routing", "NAME|FILE", "Only these routings, traces or load tables.", [])
    capture: Name | None = _option("capture", "FILE", "Judge the subject on a real run's tensors, and nothing else.")
    checkpoint: Name | None = _option("checkpoint", "DIR", "The weights for --capture.", shown="the file's")
    layer: Whole | None = _option("layer", "N", "The checkpoint's layer.", shown="the one that the capture names")
    model: Name | None = _option("model", "PRESET|config.json", "The geometry.", shown="a small one")
    activations: Many[str] = _option("activation", "NAME", "The experts' activation.", [], _OF_THE_MODEL)
    formats: Many[str] = _option("format", "NAME", "The expert weights' format.", [], _OF_THE_MODEL)
    share: Whole | None = _option("share", "N", "Only one rank's experts at world N.", shown="all that fit")
    device: str = _option("device", "cpu|cuda", "Where the subject runs.", "cpu")
    tokens: Many[Whole] = _option("tokens", "N", "The most tokens on a rank.", [DEFAULT_TOKENS], str(DEFAULT_TOKENS))
    options: dict[str, JsonValue] = _option("option", "NAME=VALUE", "A keyword for the subject's constructor.", {})
    seed: Whole = _option("seed", "N", "Of every input.", 0)
    soak: Whole = _option("soak", "ROUNDS", "Further rounds for the sequence gates.", 0)
    timeout: float | None = _option("timeout", "SECONDS", "The deadline for one case.", shown="60 or more")
    compile_timeout: float = _option("compile-timeout", "SECONDS", "How long a case may compile.", 900.0)
    shrink: float = _option("shrink", "SECONDS", "Time to spend cutting a failure down.", 10.0)
    out: Path = _option("out", "DIR", "Where receipts go.", Path(".epgate", "receipts"))
    key: Name | None = _option("key", "FILE", "A private key or signer URI.", shown="EPGATE_KEY, or a local key")
    fail_fast: bool = _option("fail-fast", "", "Stop at the first failure.", False)

    def __post_init__(self) -> None:
        for world in self.worlds:
            if not 1 <= world <= MAX_WORLD:
                raise UsageError(f"--world {world} is not from 1 to {MAX_WORLD}.")
        if self.capture is None and (self.checkpoint is not None or self.layer is not None):
            raise UsageError("--checkpoint and --layer give the weights for a --capture, so name one.")
        if self.capture is not None and (self.routings or self.share or self.soak or not self.subjects):
            raise UsageError("--capture needs a --subject, and goes with none of --routing, --share and --soak.")
        if self.device not in ("cpu", "cuda"):
            raise UsageError(f"--device {self.device!r} is neither cpu nor cuda.")
        for flag, seconds in (("timeout", self.timeout), ("compile-timeout", self.compile_timeout)):
            if seconds is not None and not (math.isfinite(seconds) and seconds > 0):
                raise UsageError(f"--{flag} {seconds} is not a positive number of seconds.")
        bounds = {"tokens": (min(self.tokens, default=0), 1), "share": (self.share, 1)}
        for flag, (value, least) in (bounds | {"soak": (self.soak, 0), "shrink": (self.shrink, 0)}).items():
            if value is not None and not value >= least:
                raise UsageError(f"--{flag} {value} is below {least}.")

    def command(self, **narrowed: Any) -> str:
        """The command for this request with some options replaced. Where its receipts go is left out."""
        request, default = replace(self, **narrowed), Request()
        names = (name for name in OPTIONS if name not in ("shrink", "out", "key"))
        stated = {name: value for name in names if (value := getattr(request, name)) != getattr(default, name)}
        return command_line(["run", *as_words(stated)])


OPTIONS: dict[str, Field[Any]] = {option.name: option for option in fields(Request)}


def as_words(options: Mapping[str, Any]) -> list[str]:
    """Fields of a `Request` as a command line gives them."""
    words = []
    for name, value in options.items():
        flag = f"--{OPTIONS[name].metadata['flag']}"
        if isinstance(value, dict):
            value = [f"{keyword}={json.dumps(given)}" for keyword, given in value.items()]
        for item in value if isinstance(value, list) else [value]:
            words += [flag] if item is True else [flag, str(item)]
    return words


def command_line(words: Iterable[str]) -> str:
    """These arguments after the program's name, as the user ran it."""
    program = ["python", sys.argv[0]] if sys.argv[0].endswith("run_gates.py") else ["epgate"]
    return shlex.join([*program, *words])


def from_here(path: Path | str) -> str:
    """A path for a command: relative where it lies under the working directory, and never mistaken for an option."""
    full = Path(path).parent.resolve() / Path(path).name
    if not full.is_relative_to(Path.cwd()):
        return str(full)
    text = str(full.relative_to(Path.cwd()))
    return f"./{text}" if text.startswith(("-", "~")) else text
