"""Tests two nodes together, with a matrix product and a collective on each device.

An agent runs this once for each of its ranks, as `python -c`, with the rank's variables and the test's id as its
argument. The last line of its output is the seconds that the test took, or else the error.
"""

from __future__ import annotations

import os
import sys
import time
from datetime import timedelta
from typing import Any

# The exit codes, which the agent's `pair_test.rs` must match.
PAIR_FAILED, NODE_FAILED, PARTNER_FAILED, UNABLE = 1, 3, 4, 5
# The partner may take this much longer to import torch.
ARRIVAL_TIMEOUT = timedelta(seconds=90)
COLLECTIVE_TIMEOUT = timedelta(seconds=20)


def multiply(torch: Any) -> tuple[Any, float]:
    """Returns this rank's device, and the time of a product whose result is known."""
    count = torch.cuda.device_count()
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]) % count)
        if count
        else torch.device("cpu")
    )
    if count:
        torch.cuda.set_device(device)
    size = 8192 if count else 256
    ones = torch.ones(size, size, device=device)
    seconds = 0.0
    # The first pass loads the libraries.
    for _ in range(2):
        began = time.monotonic()
        if not all(bool((ones @ ones == size).all()) for _ in range(8)):
            raise ArithmeticError(f"a matrix product on {device} is wrong")
        seconds = time.monotonic() - began
    return device, seconds


def reduce(torch: Any, device: Any, store: Any, rank: int, size: int) -> float:
    dist, is_gpu = torch.distributed, device.type == "cuda"
    store.set_timeout(COLLECTIVE_TIMEOUT)
    backend = "nccl" if is_gpu else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
    )
    seconds = 0.0
    # The first pass connects, and waits for the slowest rank.
    for length in (1, 1 << 26 if is_gpu else 1 << 20):
        began, values = time.monotonic(), torch.ones(length, device=device)
        dist.all_reduce(values)
        if not bool((values == size).all()):
            raise ArithmeticError("the result of all_reduce is wrong")
        seconds = time.monotonic() - began
    dist.barrier()
    return seconds


def finish(code: int, outcome: object) -> None:
    print(f"\n{outcome}".rstrip(), flush=True)
    # A group that has failed may never shut down.
    os._exit(code)


def headline(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def main() -> None:
    try:
        import torch.distributed
    except ImportError as error:
        return finish(UNABLE, headline(error))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    own_error, own_code = "", NODE_FAILED
    try:
        device, seconds = multiply(torch)
    except Exception as error:
        own_error = headline(error)
        # The driver may not yet have freed the memory of ranks that were killed.
        own_code = UNABLE if "out of memory" in own_error else NODE_FAILED
    try:
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store: Any = torch.distributed.TCPStore(host, port, timeout=COLLECTIVE_TIMEOUT)
        store = torch.distributed.PrefixStore(f"remuster/test/{sys.argv[1]}", store)
        store.set(f"product/{rank}", own_error)
        keys = [f"product/{other}" for other in range(size)]
        store.wait(keys, ARRIVAL_TIMEOUT)
        if any(store.get(key) for key in keys):
            return finish(own_code if own_error else PARTNER_FAILED, own_error)
        finish(0, seconds + reduce(torch, device, store, rank, size))
    except Exception as error:
        finish(own_code if own_error else PAIR_FAILED, own_error or headline(error))


if __name__ == "__main__":
    main()
