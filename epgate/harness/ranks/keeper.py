"""The parent of a host. When either of the two is killed, the other ends every process that the subject started."""

import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from typing import NoReturn

from epgate.harness.collector import long_lived
from epgate.harness.errors import Exit
from epgate.harness.ranks import process


def _become_host(connection: int | None, scratch: Path) -> NoReturn:
    code: int = Exit.INTERNAL
    try:
        process.end_with_parent(signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, process.STOPS)
        with long_lived():
            from epgate.harness.ranks import host

        code = host.main(connection, scratch)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)  # tearing torch down takes longer than all of a small run


def main(connection: int | None) -> int:
    """`connection` is the supervisor's socket. Without one, the host finds the supervisor through torchrun's store."""
    process.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, process.STOPS)  # until they can be passed on
    with tempfile.TemporaryDirectory(prefix="epgate-host-", ignore_cleanup_errors=True) as scratch:
        if not (host := os.fork()):
            _become_host(connection, Path(scratch))
        for number in process.STOPS:
            signal.signal(number, lambda *_: os.kill(host, signal.SIGTERM))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, process.STOPS)
        os.waitid(os.P_PID, host, os.WEXITED | os.WNOWAIT)
        signal.pthread_sigmask(signal.SIG_BLOCK, process.STOPS)
        code = os.waitstatus_to_exitcode(os.waitpid(host, 0)[1])
        process.end_descendants()
    return code if code >= 0 else Exit.NOT_MEASURED


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else None))
