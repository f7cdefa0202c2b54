"""Forms the process group of a generation, and frees a rank that is stuck in one of its collectives."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import itertools
import os
import socket
import stat
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from remuster import _torch
from remuster._training.errors import Interrupted, warn
from remuster._training.link import Orders
from remuster._training.store import Client, StoreCollective

# Only remuster is to abort a communicator, and the process is to stay alive. NCCL allows another thread to abort
# one only if it is nonblocking, and may not get back the resources of NVLS.
NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
    "NCCL_NVLS_ENABLE": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}
HANDSHAKE_POLL_S = 0.005
_FORMATIONS = itertools.count(1)


def is_asynchronous(backend: str | None) -> bool:
    """Whether collectives return before they have run, as all but gloo's do."""
    if backend is None:
        # A node whose driver is broken must fail with its error, and not wait in gloo for peers that use NCCL.
        if not torch.cuda.is_available() and torch.cuda.device_count() > 0:
            torch.cuda.init()  # type: ignore[no-untyped-call]
        return torch.cuda.is_available()
    return any(name.rpartition(":")[2] != "gloo" for name in backend.lower().split(","))


def choose_gpu(local_rank: int, count: int, current: int, in_use: set[int]) -> int:
    """The index of this rank's GPU, among the `count` that it sees. Its weights are on those `in_use`."""
    if in_use:
        return current if current in in_use else min(in_use)
    return current or local_rank % count


class Group:
    def __init__(self, orders: Orders, backend: str | None, timeout: timedelta | None) -> None:
        self.rank = int(os.environ.get("RANK", "0"))
        self.size = int(os.environ.get("WORLD_SIZE", "1"))
        self.asynchronous = is_asynchronous(backend)
        self.aborted = self._closed = False
        # Resources that last for the generation. Each has a `close` method, and may have an `abort` method.
        self.resources: list[Any] = []
        self._orders = orders
        self._backend = backend or ("nccl" if self.asynchronous else "gloo")
        self._timeout = timeout
        self._device: torch.device | None = None
        self._prefix = f"{orders.generation}.{next(_FORMATIONS) if orders.later else 0}"
        self._collectives = itertools.count()
        self._lock = threading.RLock()
        self._sockets: set[int] = set()
        self._aborted_groups: weakref.WeakSet[Any] = weakref.WeakSet()
        self._find_new: Callable[[], set[int]] = set
        self._building = threading.Event()
        self._excepthook = sys.excepthook
        self._stop_watching: Callable[[], None] = lambda: None

    @classmethod
    def of_script(cls, orders: Orders) -> Group:
        """The group that the script has formed by itself. It is never aborted."""
        backend = (
            str(dist.get_backend())
            if dist.is_initialized() and torch.cuda.is_available()
            else "gloo"
        )
        group = cls(orders, backend, None)
        size = dist.get_world_size() if dist.is_initialized() else 1
        if size != group.size:
            raise RuntimeError(
                f"{group.size} ranks were launched, but the process group has {size}; call "
                "init_process_group before the state's loop"
            )
        if size > 1 and not orders.generation:
            group._prefix = group._handshake()
        return group

    def form(self, abortable: bool, weights: Iterable[torch.Tensor]) -> None:
        """Form the process group, on the GPU of the `weights` if they have one. With `abortable`, `abort` works
        from here on."""
        if self.asynchronous and abortable:
            os.environ.update(NCCL_SETTINGS)
        if self.asynchronous and torch.cuda.is_available():
            in_use = {weight.device.index for weight in weights if weight.is_cuda}
            local_rank, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
            index = choose_gpu(local_rank, count, torch.cuda.current_device(), in_use)
            torch.cuda.set_device(index)
            # Without `device_id`, NCCL goes by the local rank. With it, every `new_group` needs all ranks.
            self._device = torch.device("cuda", index) if index != local_rank % count else None
            if self._device is not None and index == 0:
                warn(
                    f"local rank {local_rank} has its weights on its first GPU; if its peers see the same "
                    "GPUs, call torch.cuda.set_device(LOCAL_RANK) before building the model"
                )
        self._stop_watching = _torch.wrap_group_creation(self._watching)
        if abortable and not self.asynchronous:
            self._abandonably(self._initialise)
        else:
            self._initialise()
        self.check()

    def _initialise(self) -> None:
        options: dict[str, Any] = {"timeout": self._timeout} if self._timeout else {}
        if self._device is not None and "nccl" in self._backend:
            options["device_id"] = self._device
        store: dist.Store = dist.HashStore()
        if "MASTER_PORT" in os.environ and self.size > 1:
            served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            with self._watching():
                store = dist.TCPStore(
                    *self._endpoint(),
                    is_master=self.rank == 0 and not served,
                    wait_for_workers=False,
                    multi_tenant=True,
                    timeout=self._timeout or dist.default_pg_timeout,
                )
            if not self._orders.generation:
                self._prefix = self._handshake()
        dist.init_process_group(
            self._backend,
            store=dist.PrefixStore(f"remuster/{self._prefix}/group", store),
            rank=self.rank,
            world_size=self.size,
            **options,
        )

    def _abandonably(self, build: Callable[[], None]) -> None:
        """Run `build` on a thread that can be abandoned, since gloo's wait for a dead peer cannot be interrupted."""
        outcome: list[BaseException | None] = []

        def run() -> None:
            try:
                build()
                outcome.append(None)
            except BaseException as error:
                outcome.append(error)
            self._building.set()

        thread = threading.Thread(target=run, name="remuster-group", daemon=True)
        thread.start()
        self._building.wait()
        if not outcome:
            # If the thread ever returns to Python, it must not make its group the default one.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
            )
            raise Interrupted
        if outcome[0] is not None:
            raise outcome.pop() or Interrupted

    def _is_own(self, connection: socket.socket) -> bool:
        """Whether this is a connection to the store, or one of gloo's. NCCL's must be left to its own abort."""
        if connection.getpeername()[1:2] == (int(os.environ.get("MASTER_PORT", "0")),):
            return True
        # gloo has the kernel time out its connections, which NCCL, Python and event loops do not.
        return any(connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16))

    def _endpoint(self) -> tuple[str, int]:
        return os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

    def _handshake(self) -> str:
        """Agree on a new key prefix, since torchrun keeps its store across a restart."""
        own = os.urandom(8).hex()
        with contextlib.closing(
            Client(self._endpoint(), b"", f"handshake/{self._prefix}")
        ) as client:
            if self.rank > 0:
                client.set(f"rank/{self.rank}", own.encode())
                prefix = client.get(f"reply/{own}").decode()
                client.set(f"{prefix}/{self.rank}", b"")
                client.flush()
                return prefix
            for rank in range(1, self.size):
                while client.peek(f"{own}/{rank}") is None:
                    client.set(f"reply/{client.get(f'rank/{rank}').decode()}", own.encode())
                    time.sleep(HANDSHAKE_POLL_S)
        return own

    def collective(self) -> StoreCollective:
        """Open a new store collective. All ranks must open theirs in the same order."""
        if self.size == 1:
            return StoreCollective(None, 0, 1)
        return StoreCollective(self.adopt(self.connector()()), self.rank, self.size)

    def connector(self) -> Callable[[], Client]:
        """Return a factory of store clients that share a new key prefix. All ranks must call this in one order."""
        name = f"{self._prefix}/{next(self._collectives)}"
        return functools.partial(Client, self._endpoint(), self._orders.signing_key(), name)

    def adopt(self, resource: Any) -> Any:
        with self._lock:
            self.resources.append(resource)
            if self.aborted:
                self.abort()
        return resource

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Find the group's sockets among those that open within the block, since torch does not say which they
        are. Another thread may open some meanwhile."""
        before = set(_open_sockets())

        def find() -> set[int]:
            new = ((inode, fd) for inode, fd in _open_sockets().items() if inode not in before)
            return {inode for inode, fd in new if _with_socket(inode, fd, self._is_own)}

        self._find_new = find
        try:
            yield
        finally:
            with self._lock:
                # An abandoned thread gets here late, and would take the next group's sockets.
                if not self._closed:
                    self._sockets |= find()
                    self._find_new = set
                    if self.aborted:
                        self.abort()

    def abort(self) -> None:
        """Make the group's collectives fail, now and from now on. Any thread may call this."""
        with self._lock:
            if self._closed:
                return
            self.aborted = True
            self._building.set()
            own = self._sockets | self._find_new()
            for inode, fd in _open_sockets().items():
                if inode in own:
                    _with_socket(inode, fd, lambda found: found.shutdown(socket.SHUT_RDWR))
            for resource in self.resources:
                getattr(resource, "abort", lambda: None)()
            if self.asynchronous:
                self._abort_communicators()

    def _abort_communicators(self) -> None:
        """Each gets a thread, since one communicator's abort can wait for another's."""
        groups = [group for group in _torch.process_groups() if group not in self._aborted_groups]
        self._aborted_groups.update(groups)
        threads = [threading.Thread(target=own.abort, name="remuster-abort") for own in groups]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def check(self) -> None:
        """Raise unless all collectives so far have really run.

        An aborted one that was only queued leaves garbage behind and raises nothing. `aborted` is
        set before any abort, so if it is clear once the device has caught up, there was none.
        """
        if self.asynchronous and not self.aborted:
            _catch_up()
        if self.aborted or self._orders.halted:
            raise Interrupted

    def close(self) -> None:
        """Only the thread that calls the collectives may call this."""
        self.abort()
        with self._lock:
            resources, self.resources, self._closed = self.resources, [], True
        while resources:
            resources.pop().close()
        if dist.is_initialized():
            groups = weakref.WeakSet(_torch.process_groups())
            (_torch.abort_process_groups if self.asynchronous else dist.destroy_process_group)()
            # A DataLoader's worker would crash if it were the one to collect a group.
            if groups:
                gc.collect()
        # A group that failed to form has used up a name, and its peers' may not have.
        _torch.reset_group_names()
        self._stop_watching()
        sys.excepthook = self._excepthook


def _catch_up() -> None:
    if not (torch.cuda.is_available() and dist.is_initialized()):
        return
    torch.cuda.current_stream().synchronize()
    # The watchdog may have given up on a collective, after a timeout or a network error.
    error = _torch.nccl_error()
    if error is not None:
        raise dist.DistBackendError(f"NCCL has aborted a collective: {error}")


def _open_sockets() -> dict[int, int]:
    """This process's socket descriptors by inode. Unlike a descriptor, an inode is not soon reused."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            status = os.fstat(fd)
        except OSError:
            continue
        if stat.S_ISSOCK(status.st_mode):
            found[status.st_ino] = fd
    return found


def _with_socket(inode: int, fd: int, use: Callable[[socket.socket], Any]) -> Any:
    """Returns None if the socket has been closed, or if using it fails."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as duplicate:
        if os.fstat(duplicate.fileno()).st_ino == inode:
            return use(duplicate)
    return None
