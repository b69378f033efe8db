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


def route_to(host: str) -> tuple[str, str]:
    """This node's address on the route to `host`, and that host's address."""
    found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
    family, _, _, _, target = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # picks a route, and sends nothing
        return probe.getsockname()[0], str(target[0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _supervisor_address(store: Any, key: str) -> str:
    """An address of this node that the other nodes reach: loopback where the whole job is on one."""
    size = int(os.environ["WORLD_SIZE"])
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        return "127.0.0.1"
    own, _ = route_to(os.environ["MASTER_ADDR"])
    if not is_loopback(own):
        return own
    # Debian and Ubuntu resolve a machine's own name to 127.0.1.1, so ask what it means on the other nodes.
    seen = (store.get(f"{key}/master/{other}").decode() for other in range(1, size))
    return next((address for address in seen if not is_loopback(address)), own)


def _store() -> tuple[Any, str]:
    from torch.distributed.rendezvous import rendezvous

    store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=JOIN_SECONDS)))
    return store, _KEY.format(attempt=os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def accept_hosts(others: int) -> tuple[Any, str, list[Channel]]:
    """On rank 0: the store, which must outlive the run, this node's address, and the other ranks' hosts."""
    store, key = _store()
    token = secrets.token_hex(16)
    address = _supervisor_address(store, key)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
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
    return store, address, [hosts[number] for number in sorted(hosts)]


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


def connect_to_supervisor() -> Channel:
    store, key = _store()
    store.set(f"{key}/master/{rank()}", route_to(os.environ["MASTER_ADDR"])[1])
    address, port, token = json.loads(store.get(key))
    connection = socket.create_connection((address, port), timeout=JOIN_SECONDS)
    connection.sendall(f"{token} {rank()}\n".encode())
    return Channel(connection)
