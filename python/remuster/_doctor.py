"""The checks that `remuster doctor` runs. Findings are printed as they come, since any step may crash.

This file must parse on a Python that is too old, so that the doctor can report that.
"""

from __future__ import annotations

import json
import sys

found: dict[str, object] = {}


def note(name: str, value: object) -> None:
    found[name] = value
    print("\n" + json.dumps(found), flush=True)


def main() -> None:
    note("python", sys.version_info[:3])
    import torch
    import torch.distributed as dist

    note("torch", torch.__version__)
    note("cuda", torch.version.cuda)
    note("gpus", torch.cuda.device_count() if torch.cuda.is_available() else 0)
    if not dist.is_available():
        return
    note("backends", [name for name in ("gloo", "nccl") if dist.is_backend_available(name)])
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    note("has_reduced", True)
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        note("error", type(error).__name__ + ": " + str(error).strip().partition("\n")[0])
