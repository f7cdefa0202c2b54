"""The faults and the oddities of `faulty.py`. Each is an expression that it evaluates."""

from typing import NamedTuple

RANKS = 3
LAYOUTS = ["ddp", "fsdp", "pipeline"]
BACKENDS = ["gloo", "stand-in"]


class Fault(NamedTuple):
    fault_class: str
    code: str
    point: str = "top"
    layouts: tuple[str, ...] = tuple(LAYOUTS)


def culprit_of(attempt: int) -> int:
    return attempt % RANKS


def error(fault_class: str, text: str, kind: str = "RuntimeError", point: str = "top") -> Fault:
    return Fault(fault_class, f"fail({kind}({text!r}))", point)


FAULTS = {
    **{
        name: Fault("transient", f"os.kill(os.getpid(), signal.{name})")
        for name in ["SIGKILL", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSTOP"]
    },
    "a null pointer in backward": Fault("transient", "ctypes.string_at(0)", "backward"),
    "exits with 1": Fault("user", "sys.exit(1)"),
    "exits with a message": Fault("user", "sys.exit('no such shard')"),
    "exits natively": Fault("user", "os._exit(2)"),
    "finishes early": Fault("user", "os._exit(0)"),
    "raises": error("user", "a bad batch", "ValueError"),
    "raises in forward": error("user", "shapes cannot be multiplied", point="forward"),
    "raises in backward": error("user", "modified by an inplace operation", point="backward"),
    "raises a chain": Fault("user", "chain()"),
    "lacks a module": Fault("user", "__import__('absent')"),
    "lacks memory": Fault("user", "bytearray(1 << 62)"),
    "lacks GPU memory": error("user", "CUDA out of memory.", "torch.OutOfMemoryError", "forward"),
    "fills the disk": Fault("user", "os.write(os.open('/dev/full', os.O_WRONLY), b'x')"),
    "an illegal access": error("user", "CUDA error: an illegal memory access was encountered"),
    "an ECC error": error("device", "CUDA error: uncorrectable ECC error encountered"),
    "an NVLink error": error("device", "CUDA error: uncorrectable NVLink error detected"),
    "no GPUs": error("node", "No CUDA GPUs are available"),
    "a broken driver": error("node", "CUDA unknown error - this may be due to"),
    "a launch failure": error("transient", "CUDA error: unspecified launch failure"),
    "a tracker is down": error("transient", "Max retries exceeded with url: /", "ConnectionError"),
    "a stale mount": error("transient", "[Errno 116] Stale file handle", "OSError"),
    "a worker raises": Fault("user", "load(lambda: open('sample-17.jpg'))"),
    "a worker is killed": Fault("transient", "load(lambda: os.kill(os.getpid(), 9))"),
    "raises beside a thread": Fault(
        "user", "threading.Timer(FOREVER, print).start(), fail(OSError('cannot be read'))"
    ),
    "raises, and sticks at exit": Fault(
        "user", "atexit.register(time.sleep, FOREVER), fail(OSError('cannot be read'))"
    ),
    "raises through a barrier": Fault("user", "unwind(dist.barrier)"),
    "raises through a wait": Fault("user", "unwind(lambda: time.sleep(FOREVER))"),
    "sleeps": Fault("transient", "time.sleep(FOREVER)"),
    "sleeps in forward": Fault("transient", "time.sleep(FOREVER)", "forward"),
    "sleeps in backward": Fault("transient", "time.sleep(FOREVER)", "backward"),
    "waits for a lock": Fault("transient", "threading.Event().wait()"),
    "waits for a server": Fault("transient", "download(FOREVER)"),
    "waits for a command": Fault("transient", "subprocess.run(['sleep', '3600'])"),
    "a worker sticks": Fault("transient", "load(lambda: time.sleep(FOREVER))"),
    "loops": Fault("transient", "busy(FOREVER)"),
    "spins in a kernel": Fault("transient", "spin()", "backward"),
    "keeps the interpreter": Fault(
        "transient", "[ctypes.PyDLL(None).sleep(FOREVER) for _ in range(9)]"
    ),
    "skips a collective": Fault("user", "None", "metric"),
    "adds a barrier": Fault("user", "dist.barrier(), metric()", "metric"),
    "adds a collective": Fault("user", "metric(50), metric()", "metric"),
    "broadcasts instead": Fault("user", "dist.broadcast(torch.ones(3), (RANK + 1) % 3)", "metric"),
    "reduces more": Fault("user", "metric(3000)", "metric"),
    "reduces less": Fault("user", "metric(1)", "metric"),
    "reduces another type": Fault("user", "metric(dtype=torch.float64)", "metric"),
    "uses another group": Fault("user", "metric(group=twin)", "metric"),
    # A pipeline's stages share one loss, and FSDP2 shows no gradient before it is reduced.
    "its loss is NaN": Fault("user", "None", "loss", ("ddp", "fsdp")),
    "its gradient is NaN": Fault("user", "None", "gradient", ("ddp",)),
}

ODDITIES = {
    "one rank evaluates": "alone(lambda: busy(ODD_S))",
    "one rank evaluates, and prints": "alone(lambda: [print(time.sleep(1)) for _ in range(ODD_S)], 1)",
    "all ranks evaluate": "[(time.sleep(1), metric(5)) for _ in range(ODD_S)]",
    "a subgroup evaluates": "RANK < 2 and [(time.sleep(1), metric(5, left)) for _ in range(ODD_S)]",
    "one rank compiles in a command": "alone(lambda: subprocess.run(['sleep', str(ODD_S)]))",
    "one rank keeps the interpreter": "alone(lambda: [ctypes.PyDLL(None).sleep(1) for _ in range(ODD_S)])",
    "all ranks compile": "time.sleep(ODD_S)",
    "one rank saves slowly": "alone(lambda: [torch.save(torch.ones(9), 'x') or time.sleep(1) for _ in range(ODD_S)])",
    "a thread saves": "threading.Timer(ODD_S, torch.save, [torch.ones(9), 'y']).start()",
    "one rank downloads": "alone(lambda: download(ODD_S), 2)",
    "a worker is slow": "alone(lambda: load(lambda: time.sleep(ODD_S)), 1)",
    "one rank is late for a new group": "time.sleep(ODD_S * (RANK == 1)), dist.new_group([0, 1, 2])",
    "one rank works in a handler": "alone(lambda: within_handler(lambda: time.sleep(ODD_S)))",
    "one rank logs an error": "alone(lambda: within_handler(__import__('traceback').print_exc) or time.sleep(ODD_S))",
    "a receive is posted before a sleep": "prefetching(lambda: time.sleep(ODD_S))",
    "a receive is posted before work": "prefetching(lambda: busy(ODD_S))",
    "a receive is posted before one long call": "prefetching(lambda: multiply(ODD_S))",
    "a collective is overlapped": "overlapped(lambda: time.sleep(ODD_S))",
    "uneven inputs": "uneven_inputs()",
    "an uneven exchange": "uneven_exchange()",
    "barriers on different lines": "branches()",
    "objects of different sizes": "time.sleep(ODD_S * (RANK == 0)), dist.all_gather_object([0] * 3, 'x' * RANK)",
}
