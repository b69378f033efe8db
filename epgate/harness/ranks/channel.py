"""Messages over a socket. Nothing from a process that loads a subject is ever unpickled."""

import socket

from epgate.harness.ranks.messages import Message, decode, encode

SEND_SECONDS = 30
# A cut link is noticed within half a minute, and not after the two hours that Linux waits by default.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 1000 * SEND_SECONDS}


class Closed(Exception):
    """The other end has gone."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(SEND_SECONDS)
        connection.set_inheritable(False)
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in filter(vars(socket).get, _KEEPALIVE):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
        self._socket = connection
        self._pending = b""

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: Message) -> None:
        try:
            self._socket.sendall(encode(message) + b"\n")
        except OSError as error:
            raise Closed(str(error)) from None

    def read(self) -> list[Message]:
        """The messages completed by one read; none, if nothing comes for a while."""
        try:
            data = self._socket.recv(1 << 20)
            *lines, self._pending = (self._pending + data).split(b"\n")
            messages = [decode(line) for line in lines]
        except (OSError, ValueError) as error:
            if isinstance(error, TimeoutError) and error.errno is None:  # the socket's own timeout, not TCP's
                return []
            raise Closed(str(error)) from None
        if not data:
            raise Closed("end of stream")
        return messages
