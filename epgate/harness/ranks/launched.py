"""Under torchrun, each launched process brings one host, and rank 0 also supervises.

torchrun ends a job when one of its processes dies. The subject runs a level further down, so it may hang or
crash and be started again, while every launched process lives on.
"""

import hmac
import ipaddress
import json
import os
import secrets
import socket
import time
from datetime import timedelta
from typing import Any

from epgate.harness.ranks.channel import Channel, Closed

JOIN_SECONDS = 600
_KEY = "epgate/{attempt}/supervisor"


def world() -> int | None:
    """The launcher's world size, or None outside torchrun."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else None


def rank() -> int:
    return int(os.environ["RANK"]) if world() else 0


def own_address() -> tuple[socket.AddressFamily, str]:
    """This node's address on the route to the master: loopback where the whole job is on one node."""
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        return socket.AF_INET, "127.0.0.1"
    found = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)
    family, _, _, _, master = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(master)  # picks a route, and sends nothing
        return family, probe.getsockname()[0]


def on_loopback() -> bool:
    return ipaddress.ip_address(own_address()[1]).is_loopback


def _store() -> tuple[Any, str]:
    from torch.distributed.rendezvous import rendezvous

    store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
    return store, _KEY.format(attempt=os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def gather(others: int) -> tuple[Any, list[Channel]]:
    """Rank 0: wait for the other ranks' hosts. The store is returned because it must outlive the run."""
    store, key = _store()
    token = secrets.token_hex(16)
    family, address = own_address()
    hosts: dict[int, Channel] = {}
    with socket.create_server((address, 0), family=family, backlog=others + 1) as server:
        store.set(key, json.dumps([address, server.getsockname()[1], token]))
        end = time.monotonic() + JOIN_SECONDS
        while len(hosts) < others:
            server.settimeout(max(end - time.monotonic(), 0.001))
            try:
                connection, _ = server.accept()
            except TimeoutError:
                missing = sorted(set(range(1, others + 1)) - set(hosts))
                raise Closed(f"ranks {missing} did not join within {JOIN_SECONDS} s") from None
            if (joined := _greeting(connection, token)) is not None:
                hosts[joined] = Channel(connection)
    return store, [hosts[number] for number in sorted(hosts)]


def _greeting(connection: socket.socket, token: str) -> int | None:
    try:
        connection.settimeout(10)
        with connection.makefile("rb", buffering=0) as stream:
            offered, _, number = stream.readline(64).partition(b" ")
        if hmac.compare_digest(offered, token.encode()):
            return int(number)
    except (OSError, ValueError):
        pass
    connection.close()
    return None


def join() -> Channel:
    """Any other rank's host: connect to the supervisor."""
    store, key = _store()
    address, port, token = json.loads(store.get(key))
    connection = socket.create_connection((address, port), timeout=JOIN_SECONDS)
    connection.sendall(f"{token} {rank()}\n".encode())
    return Channel(connection)
