"""A rank's connection to the part of its agent that holds snapshots. The other end is `snapshots/ranks.rs`."""

from __future__ import annotations

import contextlib
import json
import socket
from typing import Any

from remuster import _rank


def connect() -> socket.socket | None:
    """None unless this process is a rank of a job that takes snapshots."""
    if _rank.page is None:
        return None
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(None)
    try:
        connection.connect(f"\0remuster-snapshots-{_rank.page[_rank.AGENT]:016x}")
    except OSError:
        connection.close()
        return None
    return connection


class Agent:
    """Serves one generation, and one thread at a time."""

    def __init__(self, connection: socket.socket, generation: int, rank: int) -> None:
        self.generation = generation
        self._connection = connection
        self._answers = connection.makefile("rb")
        self._send({"generation": generation, "rank": rank})

    def ask(self, request: str, **fields: Any) -> dict[str, Any]:
        """Raises `OSError` once the generation is over."""
        self._send({request: fields})
        line = self._answers.readline()
        if not line:
            raise ConnectionError("the agent has hung up")
        answer: dict[str, Any] = json.loads(line)
        return answer

    def close(self) -> None:
        """Any thread may call this."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._answers.close()
        self._connection.close()

    def _send(self, message: object) -> None:
        self._connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)
