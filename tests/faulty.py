"""A job of three ranks that meets one of many faults in each attempt, or does something odd but harmless.

Its argument is JSON: the `backend`, the `layout`, and the names of the `faults` or the `oddities`.
"""

import atexit
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from fault_table import FAULTS, ODDITIES, culprit_of
from torch import nn
from torch.distributed.fsdp import fully_shard

OPTIONS = json.loads(sys.argv[1])
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
LAYOUT, ODD_S = OPTIONS["layout"], OPTIONS.get("odd_s", 35)
FAULT = [*OPTIONS.get("faults", []), *[None] * (ATTEMPT + 1)][ATTEMPT]
FAULT_STEP, FOREVER = 4, 3600
LAST = 2

if OPTIONS["backend"] == "stand-in":
    import stand_in
dist.init_process_group("gloo", timeout=timedelta(seconds=OPTIONS.get("timeout_s", 600)))
twin, left, right = dist.new_group([0, 1, 2]), dist.new_group([0, 1]), dist.new_group([1, 2])
number = 0


def fail(error):
    raise error


def busy(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        torch.ones(32, 32) @ torch.ones(32, 32)


def multiply(seconds):
    """Works in a loop in which a look from another thread always finds the same instruction."""
    end, ones = time.monotonic() + seconds, torch.ones(400, 400)
    while time.monotonic() < end:
        ones @ ones


def load(action):
    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return action() or 0

    list(torch.utils.data.DataLoader(Samples(), num_workers=1))


def unwind(clean_up):
    try:
        raise ValueError("a bad sample")
    finally:
        clean_up()


def chain():
    try:
        {}["label"]
    except KeyError as error:
        raise RuntimeError("a bad batch") from error


def spin():
    lock, libc = ctypes.c_int(), ctypes.CDLL(None)
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    for _ in range(2):
        libc.pthread_spin_lock(ctypes.byref(lock))


def metric(size=3, group=None, dtype=torch.float32):
    values = torch.ones(size, dtype=dtype)
    dist.all_reduce(values, group=group)
    return values


def within_handler(action):
    try:
        raise FileNotFoundError("no checkpoint")
    except FileNotFoundError:
        action()


def download(seconds):
    one, other = socket.socketpair()
    threading.Timer(seconds, other.send, [b"x"]).start()
    one.recv(1)


def prefetching(action):
    """Both neighbours have posted a receive from the other, and the first then works."""
    values = torch.zeros(1)
    request = dist.irecv(values, 1 - RANK) if RANK < 2 else None
    if RANK == 0:
        action()
        dist.send(torch.ones(1), 1)
    if RANK < 2:
        request.wait() if RANK == 1 else None
        values.item() if RANK == 1 else None
        dist.send(torch.ones(1), 0) if RANK == 1 else request.wait()


def overlapped(action):
    """The first rank has posted a collective and works on, while the others begin with another group's."""
    values = torch.ones(1)
    work = dist.all_reduce(values, group=twin, async_op=True) if RANK == 0 else None
    action() if RANK == 0 else dist.all_reduce(values, group=twin)
    work and work.wait()
    dist.barrier()


def uneven_inputs():
    own = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
    with own.join():
        for batch in range(2 + RANK):
            time.sleep(ODD_S * (batch == 3))
            own(torch.ones(2)).sum().backward()


def uneven_exchange():
    time.sleep(ODD_S * (RANK == 1))
    dist.all_to_all_single(torch.zeros(6), torch.ones(3 * RANK + 3), [1, 2, 3], [RANK + 1] * 3)


def branches():
    time.sleep(ODD_S * (RANK == 2))
    if RANK == 0:
        dist.barrier()
    else:
        dist.barrier()


def alone(action, rank=0):
    action() if rank == RANK else None
    dist.barrier()


def reached(point):
    """Whether the fault is this rank's, here and now. If it is, it has been carried out."""
    is_due = FAULT and (point, FAULT_STEP, culprit_of(ATTEMPT)) == (
        FAULTS[FAULT].point,
        number,
        RANK,
    )
    if is_due:
        eval(FAULTS[FAULT].code)
    return is_due


class Hook(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        reached("forward")
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        reached("backward")
        return gradient * float("nan") if reached("gradient") else gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, values):
        return self.second(Hook.apply(self.first(values)))


def pipeline_pass():
    values = torch.ones(2, 6)
    if RANK > 0:
        dist.recv(values, RANK - 1)
    output = model(values.requires_grad_())
    if RANK < LAST:
        gradient = torch.empty(2, 6)
        dist.send(output.detach(), RANK + 1)
        dist.recv(gradient, RANK + 1)
        output.backward(gradient)
    else:
        output.sum().backward()
    if RANK > 0:
        dist.send(values.grad, RANK - 1)
    return output.sum()


def step():
    reached("top")
    optimizer.zero_grad()
    if LAYOUT == "pipeline":
        loss = pipeline_pass()
    else:
        loss = model(torch.ones(2, 6)).sum() * (float("nan") if reached("loss") else 1)
        loss.backward()
    optimizer.step()
    total = torch.zeros(3) if reached("metric") else metric()
    for group in [left] * (RANK < 2) + [right] * (RANK > 0):
        metric(2, group)
    # As in most scripts, one rank logs and checks the loss.
    if RANK == 0 and not (loss.detach() + total[0]).isfinite().item():
        raise FloatingPointError("the loss is NaN")


torch.manual_seed(0)
model = Model()
if LAYOUT == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif LAYOUT == "fsdp":
    fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
oddities = OPTIONS.get("oddities", [])
for number in range(FAULT_STEP + 8 + 3 * len(oddities)):
    step()
    if number % 3 == 2 and oddities:
        eval(ODDITIES[oddities.pop(0)])
dist.barrier()
dist.destroy_process_group()
