"""A backend over gloo that behaves as NCCL does. Importing this makes `init_process_group("gloo")` use it.

A collective only joins a queue, and `wait()` returns at once. The rank blocks later, when it needs a result or calls
`item()`, and then it spins. Calls that do not match hang, and so do those whose peer has died. An abort releases the
waiters with garbage. A watchdog thread logs NCCL's lines and aborts the process when a call times out.

One thing differs from a GPU: an operation on a pending result waits for it, where a GPU would queue that too.
"""

import ctypes
import inspect
import os
import queue
import sys
import threading
import time
import zlib

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ReduceOp, Work
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NAME = "stand_in"
COLLECTIVES = [
    "allreduce",
    "allreduce_coalesced",
    "broadcast",
    "reduce",
    "allgather",
    "all_gather_single",
    "all_gather_single_coalesced",
    "reduce_scatter",
    "reduce_scatter_single",
    "all_to_all_single",
    "gather",
    "scatter",
    "barrier",
]
# Spinning from the start would take the cores from the ranks that are being waited for.
SPIN_AFTER_S = 0.2
WATCHDOG_LINES = {
    "nccl2": "[TC][rank={0}] Operation timed out after {1} ms\n"
    "[TC][rank={0}] Aborting process on rank {0} due to timeout",
    "legacy": "[Rank {0}] Watchdog caught collective operation timeout: WorkNCCL(Timeout(ms)={1}) ran for too long",
}

libc = ctypes.CDLL(None)
synchronize = libc.pthread_spin_lock
# Clearing this stalls the rank's queue, as a GPU that hangs does, while its Python runs on.
running = threading.Event()
running.set()
pending = []
streams = {}


def tensors_of(values):
    return [
        value for value in tree_leaves(values) if type(value) in (torch.Tensor, torch.nn.Parameter)
    ]


def addresses(values):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_of(values)} - {0}


class Call(Work):
    def __init__(self, backend, name, arguments):
        super().__init__()
        self.backend, self.name, self.arguments = backend, name, arguments
        self.addresses = addresses(arguments)
        self.deadline = time.monotonic() + backend.timeout.total_seconds()
        self.done, self.outcome = threading.Event(), torch.futures.Future()
        self.released = threading.Lock()
        self.spin_lock = ctypes.c_int()
        libc.pthread_spin_init(ctypes.byref(self.spin_lock), 0)
        libc.pthread_spin_lock(ctypes.byref(self.spin_lock))

    def run(self):
        gloo = self.backend.gloo
        running.wait()
        if self.name not in ("send", "recv"):
            sizes = (
                []
                if self.name in ("gather", "scatter", "all_to_all_single", "barrier")
                else tensors_of(self.arguments)
            )
            own = zlib.crc32(repr((self.name, [(t.numel(), t.dtype) for t in sizes])).encode())
            signature = torch.tensor([own, -own])
            gloo.allreduce(signature, ReduceOp.MAX).wait()
            if signature[0] != -signature[1]:
                threading.Event().wait()
        getattr(gloo, self.name)(*self.arguments).wait()
        self.outcome.set_result(0)
        self.release()

    def release(self):
        # An abort and the call's own end may come at once.
        if self.released.acquire(blocking=False):
            self.done.set()
            pending.remove(self)
            libc.pthread_spin_unlock(ctypes.byref(self.spin_lock))

    def block(self):
        if not self.done.wait(SPIN_AFTER_S):
            synchronize(ctypes.byref(self.spin_lock))
            libc.pthread_spin_unlock(ctypes.byref(self.spin_lock))

    def wait(self, timeout=None):
        if self.name == "barrier":
            self.block()
        return True

    def is_completed(self):
        return self.done.is_set()

    def result(self):
        return tensors_of(self.arguments[:1])

    def get_future(self):
        future = torch.futures.Future()
        future.set_result(self.result())
        return future

    def get_future_result(self):
        return self.outcome


def drain(calls):
    while True:
        try:
            calls.get().run()
        except RuntimeError:
            return  # NCCL does not notice that a peer on the same node has died.


class StandIn(Backend):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.timeout, self.count, self.aborted = timeout, 0, False
        self.gloo = dist.ProcessGroupGloo(store, rank, size, dist.default_pg_timeout)

    def getBackendName(self):
        return NAME

    def _get_sequence_number_for_group(self):
        return self.count

    def _set_sequence_number_for_group(self):
        pass

    def enqueue(self, name, *arguments):
        # All collectives share one stream, and each direction of each pair of ranks has another.
        key = (id(self), name, arguments[1]) if name in ("send", "recv") else None
        if key not in streams:
            streams[key] = queue.Queue()
            threading.Thread(target=drain, args=(streams[key],), daemon=True).start()
        # The options belong to the caller's frame, which is gone by the time that the call runs.
        call = Call(self, name, [copy_of(each) for each in arguments])
        self.count += 1
        pending.append(call)
        if self.aborted:
            call.release()
            raise dist.DistBackendError("NCCL communicator was aborted")
        streams[key].put(call)
        return call

    def abort(self):
        self.aborted = True
        for call in list(pending):
            for tensor in call.result():
                ctypes.memset(
                    tensor.data_ptr(), 0x7F, tensor.nbytes if tensor.is_contiguous() else 0
                )
            call.release()
        streams.clear()

    def shutdown(self):
        catch_up()


def copy_of(argument):
    if not type(argument).__name__.endswith("Options"):
        return argument
    options = type(argument)()
    for name in ("reduceOp", "rootRank", "rootTensor"):
        if hasattr(argument, name):
            setattr(options, name, getattr(argument, name))
    return options


def catch_up(touched=None):
    for call in list(pending):
        if touched is None or call.addresses & touched:
            call.block()


class Device(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(issubclass(kind, dist.tensor.DTensor) for kind in types):
            return NotImplemented
        if pending and function.namespace != "c10d" and not function.is_view:
            is_item = function is torch.ops.aten._local_scalar_dense.default
            catch_up(None if is_item else addresses((args, kwargs)))
        return function(*args, **(kwargs or {}))


def synchronizing(plain):
    def method(*args, **kwargs):
        # Other threads, such as remuster's, read only what would be in the host's memory.
        if threading.get_ident() == threading.main_thread().ident:
            catch_up()
        return plain(*args, **kwargs)

    return method


def watch():
    while True:
        time.sleep(0.1)
        for call in list(pending):
            if time.monotonic() > call.deadline:
                lines = WATCHDOG_LINES[os.environ.get("STAND_IN_FOR", "nccl2")]
                print(
                    lines.format(os.environ["RANK"], call.backend.timeout.seconds * 1000),
                    file=sys.stderr,
                    flush=True,
                )
                os.abort()


def init_process_group(backend=None, *args, plain=dist.init_process_group, **kwargs):
    plain(NAME, *args, **kwargs)


__import__("torch.distributed.tensor")
for operation in [*COLLECTIVES, "send", "recv"]:
    setattr(
        StandIn, operation, lambda self, *arguments, name=operation: self.enqueue(name, *arguments)
    )
for owner, attribute in [
    (torch.Tensor, "tolist"),
    (torch.Tensor, "numpy"),
    (torch.UntypedStorage, "resize_"),
]:
    setattr(owner, attribute, synchronizing(getattr(owner, attribute)))
# The flight recorder is to show the script's line, as it would with no mode in between.
dispatch = inspect.unwrap(Device.__torch_dispatch__)
dispatch.__code__ = dispatch.__code__.replace(co_filename=f"{torch.__path__[0]}/stand_in.py")
dist.Backend.register_backend(NAME, StandIn, devices=["cpu"])
dist.init_process_group = init_process_group
threading.Thread(target=watch, daemon=True).start()
Device().__enter__()
