"""How fast does a new rank get 1 GB of state, beside a bare gloo broadcast, and in how much memory?

Run with no arguments, it starts itself as the ranks of both.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import harness
from harness import Launcher

STATE_BYTES = 10**9
TENSORS = 100
ROUNDS = 5


def peak_mb() -> float:
    """The most memory that this process has had since the last call."""
    peak = harness.peak_mb(os.getpid())
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def broadcast() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    data = torch.ones(STATE_BYTES, dtype=torch.uint8)
    for _ in range(ROUNDS):
        dist.barrier()
        began = time.monotonic()
        dist.broadcast(data, 0)
        if dist.get_rank() == 1:
            print(time.monotonic() - began)
    dist.destroy_process_group()


def recover() -> None:
    import torch

    import remuster

    # Adam keeps two more tensors for each parameter, which a new rank does not have yet.
    model = torch.nn.ParameterList(torch.ones(STATE_BYTES // 12 // TENSORS) for _ in range(TENSORS))
    optimizer = torch.optim.Adam(model.parameters())
    state = remuster.State(model=model, optimizer=optimizer)

    @remuster.recoverable(state, backend="gloo")
    def train() -> None:
        rank, restart = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("peak", rank, restart, peak_mb())
        for step in state.steps(2 * ROUNDS + 2):
            if step == 2 * restart + 2:
                print("rest", rank, restart, peak_mb() and peak_mb())
                torch.distributed.barrier()
                if rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                torch.distributed.barrier()
            for parameter in model:
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            optimizer.zero_grad()

    train()


def main() -> None:
    command = [*harness.TORCHRUN.command, "--nproc-per-node", "2", __file__, "broadcast"]
    bare = list(map(float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split()))
    # Freed tensors then go back to the system at once, so that a peak shows what was needed.
    environment = {"MALLOC_MMAP_THRESHOLD_": "1000000"}
    launcher = Launcher("", harness.remuster().command, environment, 2, __file__)
    with harness.running(launcher, arguments=["recover"]) as run:
        if run.process.wait() != 0:
            raise RuntimeError(run.output())
        ours = [incident["phases_ms"]["restore"] / 1000 for incident in run.report()["incidents"]]
        lines = [line.split() for line in (run.directory / "output").read_text().splitlines()]
    print(f"bare broadcast  {harness.spread(bare)}")
    print(f"restore phase   {harness.spread(ours)}")
    print(f"speed, as a share of the broadcast's: {median(bare) / median(ours):.0%}")
    for rank, role in enumerate(["source", "new rank"]):
        rest, peak = (
            max(float(line[3]) for line in lines if line[:2] == [kind, str(rank)])
            for kind in ("rest", "peak")
        )
        print(f"{role}: {rest:.0f} MB between steps, at most {peak:.0f} MB during a recovery")


if __name__ == "__main__":
    {"broadcast": broadcast, "recover": recover, "": main}["".join(sys.argv[1:])]()
