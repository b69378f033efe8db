"""JSON messages over a socket. Nothing from a process that loads a subject is ever unpickled."""

import json
import socket
from typing import Any

Message = dict[str, Any]

SEND_SECONDS = 30


class Closed(Exception):
    """The other end has gone."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SEND_SECONDS)
        connection.set_inheritable(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket = connection
        self._pending = b""

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Message) -> None:
        try:
            self._socket.sendall(json.dumps(message).encode() + b"\n")
        except OSError as error:
            raise Closed(str(error)) from None

    def read(self) -> list[Message]:
        """The messages completed by one read; none, if nothing comes for a while."""
        try:
            data = self._socket.recv(1 << 20)
            *lines, self._pending = (self._pending + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except TimeoutError:
            return []
        except (OSError, ValueError) as error:
            raise Closed(str(error)) from None
        if not data:
            raise Closed("end of stream")
        return messages
