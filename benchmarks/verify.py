"""Measures `epgate verify`, process start included: its time on 1,000 receipts, and its memory on 10,000.

Exits 0 if those are under 2 s and 300 MB, 1 if not, and 3 if other numbers of receipts leave that open.
"""

import argparse
import hashlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from epgate.harness.admission.receipt_files import read_receipts
from epgate.harness.errors import Exit
from epgate.harness.run.signing import open_signer
from epgate.receipts import envelope
from epgate.receipts.schema import Receipt, Verdict, worst

EPGATE = [sys.executable, "-m", "epgate"]
POLICY = 'trust = ["key.pub"]\n[[require]]\nsubject = "all-to-all"\nworld = 2\n'


def under_seed(receipt: Receipt, seed: int) -> Receipt:
    """As another run would have it: no two results have the same digests, count or time."""

    def other(digest: str | None) -> str:
        return hashlib.sha256(f"{digest} {seed}".encode()).hexdigest()

    results = tuple(
        result.model_copy(
            update={
                "output_sha256": other(result.output_sha256),
                "invariants": {case: other(digest) for case, digest in result.invariants.items()},
                "elements": result.elements and result.elements + seed,
                "seconds": seed / 1000,
            }
        )
        for result in receipt.results
    )
    return receipt.model_copy(update={"seed": seed, "run": other(receipt.run)[:16], "results": results})


def verify(*paths: Path, policy: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and the peak resident megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([*EPGATE, "verify", *paths, "--policy", policy], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def verdict(met: bool, receipts: int, target: int) -> Verdict:
    if met:
        return "passed" if receipts >= target else "not_measured"
    return "failed" if receipts <= target else "not_measured"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--receipts", type=int, default=1000, help="for the time")
    parser.add_argument("--most", type=int, default=10_000, help="receipts for the memory")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    most = max(arguments.most, arguments.receipts)
    with tempfile.TemporaryDirectory() as scratch:
        key, real, some, more, policy = (Path(scratch, name) for name in ("key", "real", "some", "more", "policy.toml"))
        policy.write_text(POLICY)
        # One real run of every gate, signed again under other seeds: each receipt is full-size, and counts.
        measure = ["run", "--subject", "all-to-all", "--world", "2", "--key", str(key), "--out", str(real)]
        for words in (["keygen", str(key)], measure):
            subprocess.run([*EPGATE, *words], check=True, stdout=subprocess.DEVNULL)
        (receipt,) = read_receipts([real], None).receipts
        signer = open_signer(key).signer
        some.mkdir()
        more.mkdir()
        for seed in range(most):
            path = (some if seed < arguments.receipts else more) / f"{seed}.json"
            size = path.write_bytes(envelope.seal(under_seed(receipt, seed), signer))
        timed = [verify(some, policy=policy) for _ in range(arguments.repeats)]
        wall, cpu, _ = map(statistics.median, zip(*timed, strict=True))
        _, seconds, megabytes = verify(some, more, policy=policy)
    print(f"each receipt has {len(receipt.results)} modes and {size / 1000:.0f} kB")
    print(f"{arguments.receipts} receipts, median of {arguments.repeats}: {wall:.2f} s wall, {cpu:.2f} s CPU")
    print(f"{most} receipts: {megabytes:.0f} MB at the peak, {seconds:.1f} s CPU")
    return Exit[worst([verdict(wall < 2, arguments.receipts, 1000), verdict(megabytes < 300, most, 10_000)]).upper()]


if __name__ == "__main__":
    sys.exit(main())
