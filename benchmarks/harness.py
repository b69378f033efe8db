"""The harness's own cost: against a bare spawn, for the default run, and as tokens grow. Run it on an idle machine.

Exits 1 if a target is missed.
"""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

COMMAND = [sys.executable, str(Path(__file__).resolve().parents[1] / "run_gates.py"), "run"]
BARE_SPAWN = """
import torch.multiprocessing

def rank(number):
    pass

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, nprocs=16)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    cases: int

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s {self.gigabytes:5.2f} GB" + (f" {self.cases:5} cases" if self.cases else "")


def memory(top: psutil.Process) -> int:
    """Of a process and all below it, with a shared page counted once."""
    total = 0
    for process in (top, *top.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def cost(command: list[str], folder: str) -> Cost:
    start, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while True:
            try:
                code = process.wait(3.0)  # looking at memory takes a tenth of a second
                break
            except psutil.TimeoutExpired:
                peak = max(peak, memory(process))
        seconds = time.monotonic() - start
        log.seek(0)
        text = log.read()
    if code:
        sys.exit(f"{' '.join(command)} ended with {code}:\n{text}")
    cases = re.search(r"PASSED: ([\d,]+) case", text)
    return Cost(seconds, peak / 1e9, int(cases[1].replace(",", "")) if cases else 0)


def spawn(folder: str) -> bool:
    Path(folder, "bare.py").write_text(BARE_SPAWN)
    bare = cost([sys.executable, "bare.py"], folder)
    gates = cost([*COMMAND, "--subject", "all-to-all", "--world", "16"], folder)
    print(f"bare spawn of 16 ranks    {bare}")
    print(f"all-to-all at world 16    {gates}: {gates.seconds / bare.seconds:.2f} spawns")
    return gates.seconds <= 3 * bare.seconds


def default(folder: str) -> bool:
    run = cost(COMMAND, folder)
    print(f"default run               {run}")
    return run.seconds < 120 and run.gigabytes < 4


def tokens(folder: str) -> bool:
    # Only gates whose sizes all follow --tokens: the others' fixed cost would flatter the ratio.
    before, met, gates = None, True, ["--gate", "delivery", "--gate", "gradients"]
    for count in (24, 240, 2400):
        now = cost([*COMMAND, "--subject", "all-to-all", "--world", "8", *gates, "--tokens", str(count)], folder)
        growth = before and f": {now.seconds / before.seconds:.1f} and {now.gigabytes / before.gigabytes:.1f} times"
        print(f"world 8, {count:4} tokens      {now}{growth or ''}")
        if before:
            met &= now.seconds <= 10 * before.seconds and now.gigabytes <= 10 * before.gigabytes
        before = now
    return met


def main() -> int:
    parts = {"spawn": spawn, "default": default, "tokens": tokens}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    chosen = parser.parse_args().only or parts
    print(f"{os.cpu_count()} cores")
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name in chosen if not parts[name](folder)]
    print(f"MISSED: {', '.join(missed)}" if missed else f"Met: {', '.join(chosen)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
