"""What the scripts in this directory share. None of it imports remuster.

Their one argument is JSON. Each logs its steps to `steps.log`, and its results to `final-RANK`.
"""

import hashlib
import json
import os
import pathlib
import random
import signal
import sys
import time

import torch

OPTIONS = json.loads(sys.argv[1]) if sys.argv[1:] else {}
RANK = int(os.environ.get("RANK", 0))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
VOCABULARY, LENGTH = 32, 8
if OPTIONS.get("stand_in"):
    sys.path.append(str(pathlib.Path(__file__).parent.parent))
    __import__("stand_in")


class Tokens(torch.utils.data.Dataset):
    """With `noise`, it draws from the generators of whichever process loads it."""

    def __init__(self, size, seed=0, noise=False):
        generator = torch.Generator().manual_seed(seed)
        self.rows = torch.randint(VOCABULARY, (size, LENGTH), generator=generator)
        self.noise = noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].clone()
        if self.noise:
            row[random.randrange(LENGTH)] = torch.randint(VOCABULARY, ())
        return {"input_ids": row, "labels": row}


def happen(point, step):
    """Carries out the first fault of `faults` that has not happened, if it is for here and now.

    A fault is the point, the step, the rank and what it does: a signal's name, `raise`, `ecc` or `wait`.
    """
    for number, (where, when, rank, what) in enumerate(OPTIONS.get("faults", [])):
        done = pathlib.Path(f"fault-{number}")
        if done.exists():
            continue
        if (where, when, rank) == (point, step, RANK):
            done.touch()
            if what == "raise":
                raise RuntimeError(f"a bad step, {step}")
            if what == "ecc":
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            while what == "wait" and not os.path.exists(f"go-{number}"):
                time.sleep(0.01)
            if what != "wait":
                os.kill(os.getpid(), getattr(signal, what))
            while what == "SIGTERM" and not is_pausing():
                time.sleep(0.01)
        return


def is_pausing():
    """Whether the controller has answered a notice. The steps that are left could otherwise be over first."""
    names = ("remuster._frameworks.run", "remuster._training.session")
    return any(sys.modules[name].Process.orders.pausing for name in names if name in sys.modules)


def finish_step(step, **more):
    time.sleep(OPTIONS.get("pause", 0))
    line = {"step": step, "rank": RANK, "attempt": ATTEMPT, "pid": os.getpid(), "at": time.time()}
    with open("steps.log", "a") as log:
        log.write(json.dumps({**line, **more}) + "\n")


def digest(model):
    checksum = hashlib.sha256()
    for tensor in model.state_dict().values():
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        checksum.update(whole.cpu().numpy().tobytes())
    return checksum.hexdigest()


def report(results):
    pathlib.Path(f"final-{RANK}").write_text(json.dumps(results))
