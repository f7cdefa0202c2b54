"""A client of the c10d store, for the ranks' own agreements and for the agents' keepers.

torch's client cannot be interrupted, retries a dead server for minutes, and prints C++ stack traces.
"""

from __future__ import annotations

import contextlib
import hmac
import pickle
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

VALIDATE, SET, GET, CHECK, WAIT, DELETE, PING = 0, 1, 3, 5, 6, 8, 13
MAGIC = 0x3C85F7CE
CONNECT_TIMEOUT_S = 5
SIGNATURE_BYTES = 32
# This many requests fit the sockets' buffers, so that they can be sent before any answer is read.
PIPELINED_MAX = 128

Result = TypeVar("Result")


def _string(data: bytes) -> bytes:
    return struct.pack("Q", len(data)) + data


class Client:
    """A store client that signs values with `key`, since they are pickles and anyone can reach the store."""

    def __init__(self, endpoint: Sequence[Any], key: bytes, prefix: str = "") -> None:
        host, port = endpoint
        # For a name that is not bytes, Python would first import its IDNA codec.
        address: Any = (host or "127.0.0.1").encode(), port
        self._socket = socket.create_connection(address, CONNECT_TIMEOUT_S)
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(struct.pack("=BI", VALIDATE, MAGIC))
        self._signer = hmac.new(key, digestmod="sha256")
        self.prefix = prefix

    def set_timeout(self, seconds: float) -> None:
        self._socket.settimeout(seconds)

    def abort(self) -> None:
        """Make every call fail, those under way in other threads too."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()
        self._socket.close()

    def set(self, name: str, value: bytes, lazily: bool = False) -> None:
        """Set a value without waiting for the server.

        With `lazily`, the kernel may hold the value back for 200 ms, or until this process dies.
        """
        head = bytes([SET]) + self._name(name) + struct.pack("Q", SIGNATURE_BYTES + len(value))
        self._socket.sendall(
            b"".join((head, self._signature_of(value), value)), socket.MSG_MORE * lazily
        )

    def flush(self) -> None:
        self._ask(struct.pack("=BI", PING, 0), 4)

    def peek(self, name: str) -> bytes | None:
        missing = self._ask(struct.pack("=BQ", CHECK, 1) + self._name(name), 1)[0]
        return None if missing else self._read(name)

    def get(self, name: str) -> bytes:
        self._ask(struct.pack("=BQ", WAIT, 1) + self._name(name), 1)
        return self._own(name, self._read(name))

    def take_all(self, names: list[str]) -> list[bytes]:
        """Wait for the values, and delete them. Many share a round trip."""
        values = []
        for start in range(0, len(names), PIPELINED_MAX):
            some = names[start : start + PIPELINED_MAX]
            keys = [self._name(name) for name in some]
            self._ask(struct.pack("=BQ", WAIT, len(keys)) + b"".join(keys), 1)
            self._socket.sendall(
                b"".join(bytes([GET]) + key + bytes([DELETE]) + key for key in keys)
            )
            for name in some:
                values.append(self._own(name, self._receive_value()))
                self._receive(8)
        return values

    def _own(self, name: str, value: bytes | None) -> bytes:
        if value is None:
            raise ConnectionError(f"`{name}` in the store was not written by a rank of this job")
        return value

    def delete(self, name: str) -> None:
        self._ask(bytes([DELETE]) + self._name(name), 8)

    def _read(self, name: str) -> bytes | None:
        self._socket.sendall(bytes([GET]) + self._name(name))
        return self._receive_value()

    def _receive_value(self) -> bytes | None:
        (length,) = struct.unpack("Q", self._receive(8))
        data = self._receive(length)
        signature, value = data[:SIGNATURE_BYTES], data[SIGNATURE_BYTES:]
        return value if hmac.compare_digest(signature, self._signature_of(value)) else None

    def _signature_of(self, value: bytes) -> bytes:
        signature = self._signer.copy()
        signature.update(value)
        return signature.digest()

    def _name(self, name: str) -> bytes:
        return _string(f"remuster/{self.prefix}/{name}".encode())

    def _ask(self, request: bytes, length: int) -> bytes:
        self._socket.sendall(request)
        return self._receive(length)

    def _receive(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            chunk = self._socket.recv(min(length - len(data), 1 << 20))
            if not chunk:
                raise ConnectionError("Connection closed by peer: the store has gone")
            data += chunk
        return bytes(data)


class StoreCollective:
    """Gathers values at rank 0. All ranks must make the same calls, from one thread each."""

    def __init__(self, client: Client | None, rank: int, size: int) -> None:
        self._client = client
        self.rank = rank
        self.size = size
        self._round = 0
        self._verdict: str | None = None

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value on rank 0. The other ranks get an empty list, and do not wait."""
        self._round += 1
        if self._client is None or self.size == 1:
            return [value]
        if self.rank > 0:
            self._client.set(f"{self._round}/{self.rank}", pickle.dumps(value))
            return []
        names = [f"{self._round}/{rank}" for rank in range(1, self.size)]
        return [value, *map(pickle.loads, self._client.take_all(names))]

    def deal(self, make: Callable[[], list[Result]]) -> Result:
        """Each rank gets its own of the values that rank 0 makes."""
        self._round += 1
        if self._client is not None and self.rank > 0:
            own: Result = pickle.loads(*self._client.take_all([f"{self._round}/{self.rank}"]))
            return own
        values = make()
        if self._client is not None:
            for rank in range(1, self.size):
                self._client.set(f"{self._round}/{rank}", pickle.dumps(values[rank]))
        return values[0]

    def decide(self, value: Any, judge: Callable[[list[Any]], Result]) -> Result:
        """Every rank gets what rank 0 makes of all their values."""
        values = self.gather(value)
        name = f"{self._round}/verdict"
        if self._client is None or self.size == 1:
            return judge(values)
        if self.rank > 0:
            verdict: Result = pickle.loads(self._client.get(name))
            return verdict
        verdict = judge(values)
        self._client.set(name, pickle.dumps(verdict))
        # Every rank has read the last verdict, or it would not have sent this round's value.
        if self._verdict is not None:
            self._client.delete(self._verdict)
        self._verdict = name
        return verdict
