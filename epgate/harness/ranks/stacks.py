"""Stacks cut down to the frames that a subject's author needs."""

import linecache
import re
import traceback
from collections.abc import Sequence
from pathlib import Path

import epgate

_OURS = tuple(str(Path(epgate.__file__).parent / package) for package in ("harness", "gates"))
_MOST_FRAMES = 8
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def _keep(frames: list[tuple[str, int, str]]) -> list[str]:
    """The frames below epgate's last one, outermost first, or else that frame itself."""
    ours = [at for at, (file, _, _) in enumerate(frames) if file.startswith(_OURS) and not file.endswith("worker.py")]
    below = frames[min(ours[-1] + 1, len(frames) - 1) :] if ours else frames
    below = [frame for frame in below if not frame[0].startswith(("<frozen", _OURS[0]))] or below
    if len(below) > _MOST_FRAMES:
        below = below[: _MOST_FRAMES // 2] + below[-_MOST_FRAMES // 2 :]
    return [f"{file}:{line} in {function}" for file, line, function in below]


def trace_of(error: BaseException) -> list[str]:
    return _keep(
        [(frame.filename, frame.lineno or 0, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    )


def parse_dump(text: str) -> list[str]:
    """The main thread's stack in faulthandler's text. That thread comes last, its innermost frame first."""
    threads = [_FRAME.findall(part) for part in text.split("(most recent call first):")]
    main: list[tuple[str, str, str]] = next((frames for frames in reversed(threads) if frames), [])
    return _keep([(file, int(line), function) for file, line, function in reversed(main)])


def waits_for_peers(stack: Sequence[str]) -> bool:
    """Whether the stack ends in a collective, or in the wait for a message."""
    if not (stack and (frame := re.fullmatch(r"(.*):(\d+) in .*", stack[-1]))):
        return False
    return "torch/distributed" in frame[1] or ".wait()" in linecache.getline(frame[1], int(frame[2]))
