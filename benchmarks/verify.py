"""Times `epgate verify` on 1,000 receipts, process start included.

Exits 0 if that is under 2 s, 1 if not, and 3 if another number of receipts leaves it open.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.run.signing import open_signer

EPGATE = [sys.executable, "-m", "epgate"]
POLICY = 'trust = ["key.pub"]\n[[require]]\nsubject = "all-to-all"\nworld = 2\n'


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--receipts", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        key, real, many, policy = (Path(scratch, name) for name in ("key", "real", "many", "policy.toml"))
        policy.write_text(POLICY)
        # One real run of every gate, signed again under other seeds: each receipt is full-size, and counts.
        measure = ["run", "--subject", "all-to-all", "--world", "2", "--key", str(key), "--out", str(real)]
        for words in (["keygen", str(key)], measure):
            subprocess.run([*EPGATE, *words], check=True, stdout=subprocess.DEVNULL)
        (receipt,) = read_receipts([real], None).receipts
        signing = open_signer(key)
        for seed in range(arguments.receipts):
            size = signing.write(receipt.model_copy(update={"seed": seed}), many).stat().st_size
        walls, cpus = [], []
        for _ in range(arguments.repeats):
            wall, cpu = time.perf_counter(), cpu_seconds()
            subprocess.run([*EPGATE, "verify", many, "--policy", policy], check=True, stdout=subprocess.DEVNULL)
            walls.append(time.perf_counter() - wall)
            cpus.append(cpu_seconds() - cpu)
    print(f"{arguments.receipts} receipts of {len(receipt.results)} modes and {size / 1000:.0f} kB each")
    print(f"median of {arguments.repeats}: {statistics.median(walls):.2f} s wall, {statistics.median(cpus):.2f} s CPU")
    if statistics.median(walls) < 2:
        return 0 if arguments.receipts >= 1000 else 3
    return 1 if arguments.receipts <= 1000 else 3


if __name__ == "__main__":
    sys.exit(main())
