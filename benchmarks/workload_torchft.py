"""`workload.py` with torchft, tuned as far as is known.

torchft starts no replica again, so this is also its launcher: a fork server, which is the quickest.
"""

import gc
import mmap
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from typing import Any

import harness
import mlp
import torch
import torch._dynamo
import torch.distributed as dist
import torchft

TIMEOUT = timedelta(seconds=1)
TUNING = ["--join_timeout_ms", "100", "--quorum_tick_ms", "10", "--heartbeat_timeout_ms", "100"]


def train(rank: int, lighthouse: str, deaths: memoryview, pause: float) -> None:
    (model, optimizer), log = mlp.build(), mlp.Log()

    def load(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=TIMEOUT),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=harness.RANKS - 1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"replica_{rank}",
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=20),
    )
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        mlp.find_gradients(model, manager.current_step(), rank)
        # Its DDP wrapper asserts when a collective fails, which kills the survivors.
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        flat = torch.cat([gradient.view(-1) for gradient in gradients])
        manager.allreduce(flat).wait()
        for gradient, mean in zip(
            gradients, torch.split(flat, [g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(mean.view_as(gradient))
        if manager.should_commit():
            optimizer.step()
            log.note_step(deaths[0], rank)
            time.sleep(pause)


def main() -> None:
    address, deaths = f"127.0.0.1:{harness.free_port()}", memoryview(mmap.mmap(-1, 8)).cast("Q")
    replicas = ["--min_replicas", str(harness.RANKS - 1)]
    lighthouse = subprocess.Popen(["torchft_lighthouse", "--bind", address, *replicas, *TUNING])
    ranks: dict[int, int] = {}

    def start(rank: int) -> None:
        pid = os.fork()
        if pid == 0:
            try:
                train(rank, address, deaths, float(sys.argv[-1]))
            finally:
                os._exit(1)
        ranks[pid] = rank

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    gc.freeze()
    try:
        for rank in range(harness.RANKS):
            start(rank)
        while True:
            rank = ranks.pop(os.wait()[0])
            deaths[0] += 1
            start(rank)
    finally:
        for pid in [*ranks, lighthouse.pid]:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
