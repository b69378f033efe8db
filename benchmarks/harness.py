"""The harness's own cost, against its targets. Run it on an idle machine.

Exits 1 if a target is missed, and otherwise 3 if one of those chosen could not be measured.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.inputs.models import PRESETS
from epgate.receipts.schema import Receipt, Result

COMMAND = [sys.executable, str(Path(__file__).resolve().parents[1] / "run_gates.py"), "run", "--out", "out"]
TOKENS = 4096
ONE_GATE = "--subject all-to-all --world 2 --gate delivery"
BARE_SPAWN = """
import torch.multiprocessing

def rank(number):
    pass

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, nprocs=16)
"""


class NotMeasured(Exception):
    pass


class Missed(Exception):
    pass


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    receipts: list[Receipt]

    def __str__(self) -> str:
        cases = sum(result.cases for receipt in self.receipts for result in receipt.results)
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB" + (f", {cases} cases" if cases else "")


def memory(top: psutil.Process) -> int:
    """The memory of a process and all below it, with a shared page counted once."""
    total = 0
    for process in (top, *top.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def cost(command: list[str], sample_seconds: float = 3.0) -> Cost:
    """Runs a command in an empty folder. Each sample of its memory takes about a tenth of a second."""
    start, peak = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "bare.py").write_text(BARE_SPAWN)
        Path(folder, "out").mkdir()
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)
        while True:
            try:
                code = process.wait(sample_seconds)
                break
            except psutil.TimeoutExpired:
                peak = max(peak, memory(process))
        seconds = time.monotonic() - start
        if code:
            log.seek(0)
            raise (NotMeasured if code in (2, 3) else Missed)(f"the run ended with {code}:\n{log.read()}")
        return Cost(seconds, peak / 1e9, list(read_receipts([Path(folder, "out")], None).receipts))


@cache
def bare_spawn() -> Cost:
    bare = cost([sys.executable, "bare.py"])
    print(f"bare spawn of 16 ranks: {bare}")
    return bare


def one_gate(given: Path | None) -> bool:
    """One gate at world 2 takes at most twice the time of `import torch`."""
    commands = [sys.executable, "-c", "import torch"], [*COMMAND, *ONE_GATE.split()]
    turns = [[cost(command, sample_seconds=60).seconds for command in commands] for _ in range(5)]
    bare, gate = map(statistics.median, zip(*turns, strict=True))
    print(f"import torch: {bare:.2f} s; one gate at world 2: {gate:.2f} s, {gate / bare:.2f} times (target 2)")
    return bool(gate <= 2 * bare)


def spawn(given: Path | None) -> bool:
    """all-to-all at world 16 takes at most three bare spawns of 16 ranks."""
    bare, gates = bare_spawn(), cost([*COMMAND, "--subject", "all-to-all", "--world", "16"])
    print(f"all-to-all at world 16: {gates}; {gates.seconds / bare.seconds:.2f} spawns (target 3)")
    return gates.seconds <= 3 * bare.seconds


def default(given: Path | None) -> bool:
    """The default run takes at most six bare spawns of 16 ranks, and under 4 GB."""
    bare, run = bare_spawn(), cost(COMMAND)
    print(f"default run: {run}; {run.seconds / bare.seconds:.2f} spawns (target 6, and 4 GB)")
    return run.seconds <= 6 * bare.seconds and run.gigabytes < 4


def tokens(given: Path | None) -> bool:
    """Ten times the tokens take at most ten times the time."""
    # The cases' own time, in gates whose sizes all follow --tokens: any fixed cost would flatter the ratio.
    words = "--subject all-to-all --world 8 --gate delivery --gate gradients --tokens 40 --tokens 400 --tokens 4000"
    receipts = cost([*COMMAND, *words.split()]).receipts
    times = sorted((r.setting.geometry.max_tokens, sum(one.seconds or 0 for one in r.results)) for r in receipts)
    met = True
    for (fewer, before), (more, after) in itertools.pairwise(times):
        print(f"{fewer} to {more} tokens: {before:.1f} to {after:.1f} s, {after / before:.1f} times (target 10)")
        met &= after <= 10 * before
    return met


def cpu_memory(given: Path | None) -> bool:
    """all-to-all's delivery passes in 10 GB: qwen3-30b, 4096 tokens a rank, world 8, two cores."""
    me = psutil.Process()
    cores = me.cpu_affinity()
    me.cpu_affinity(cores[:2])
    try:
        words = f"--subject all-to-all --model qwen3-30b --tokens {TOKENS} --world 8 --gate delivery"
        run = cost([*COMMAND, *words.split()], sample_seconds=0.5)
    finally:
        me.cpu_affinity(cores)
    print(f"delivery under every routing: {run} (target 10 GB)")
    return run.gigabytes <= 10


def on_gpu(given: Path | None, subject: str, gate: str, world: int) -> Result:
    """The newest result of a gate under balanced routing, on one GPU, for all of DeepSeek-V3 at 4096 tokens."""
    words = f"--device cuda --model deepseek-v3 --share 1 --tokens {TOKENS} --routing balanced"
    words += f" --subject {subject} --gate {gate} --world {world}"
    receipts = read_receipts([given], None).receipts if given else cost([*COMMAND, *words.split()]).receipts
    for receipt in sorted(receipts, key=lambda receipt: receipt.created, reverse=True):
        setting, sizes = receipt.setting, receipt.setting.geometry
        if (
            (receipt.subject.name, setting.device, setting.world, sizes.max_tokens) == (subject, "cuda", world, TOKENS)
            and (sizes.hidden, sizes.experts, sizes.top_k, sizes.intermediate) == PRESETS["deepseek-v3"].shape
            and (world == 1 or setting.topology == "shared-gpu")
            and not receipt.subject.options
        ):
            for result in (one for one in receipt.results if (one.gate, one.routing) == (gate, "balanced")):
                if result.verdict == "failed":
                    raise Missed(f"{subject} failed {gate} at world {world}")
                if receipt.outcome(result) == "passed" and result.seconds and result.peak_bytes:
                    return result
    raise NotMeasured(f"no receipt has a timed pass of {words} on one GPU")


def gpu_delivery(given: Path | None) -> bool:
    """An all-to-all delivery case takes 2 s at world 8 and 5 s at 16, and 1 GiB a rank beyond the subject's tensors."""
    model, met = PRESETS["deepseek-v3"], True
    # The least that a round trip holds, in BF16: x and the output, and the rows received, computed and returned.
    own = 2 * TOKENS * model.hidden * (2 + 3 * model.top_k)
    for world, target in ((8, 2), (16, 5)):
        result = on_gpu(given, "all-to-all", "delivery", world)
        seconds, beyond = (result.seconds or 0) / result.cases, ((result.peak_bytes or 0) - own) / 2**30
        print(f"world {world}: {seconds:.2f} s a case (target {target})", end="; ")
        print(f"{beyond:.2f} GiB a rank beyond the subject's {own / 2**30:.2f} (target 1)")
        met &= seconds <= target and beyond <= 1
    return met


def gpu_experts(given: Path | None) -> bool:
    """A forward case of the bridge, with all 256 experts, takes 3 s."""
    result = on_gpu(given, "bridge", "forward", 1)
    seconds = (result.seconds or 0) / result.cases
    print(f"bridge: {seconds:.2f} s a case (target 3)")
    return seconds <= 3


TARGETS: dict[str, Callable[[Path | None], bool]] = {
    target.__name__.replace("_", "-"): target
    for target in (one_gate, spawn, default, tokens, cpu_memory, gpu_delivery, gpu_experts)
}


def main() -> int:
    epilog = "\n".join(f"{name}: {target.__doc__}" for name, target in TARGETS.items())
    parser = argparse.ArgumentParser(None, None, __doc__, epilog, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=TARGETS, action="append")
    parser.add_argument("--receipts", type=Path, metavar="DIR", help="take the GPU figures from these receipts")
    arguments = parser.parse_args()
    if arguments.receipts and not arguments.receipts.exists():
        parser.error(f"{arguments.receipts} does not exist")
    print(f"{os.cpu_count()} cores")
    verdicts = {}
    for name in arguments.only or TARGETS:
        try:
            verdicts[name] = "met" if TARGETS[name](arguments.receipts) else "MISSED"
        except (Missed, NotMeasured) as reason:
            print(reason)
            verdicts[name] = "MISSED" if isinstance(reason, Missed) else "not measured"
        print(f"{name}: {verdicts[name]}", flush=True)
    return 1 if "MISSED" in verdicts.values() else 3 if "not measured" in verdicts.values() else 0


if __name__ == "__main__":
    sys.exit(main())
