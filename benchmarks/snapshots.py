"""What do snapshots of 1 GB of sharded state cost in time and memory, and how fast are they restored?"""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import harness
from harness import Launcher, Run
from node_loss import parent

RANKS = 2
TENSORS, TENSOR_BYTES = 3 * 80, 1020 * 1020 * 4
RANK_BYTES = TENSORS * TENSOR_BYTES // RANKS
WARM_UP, STEPS, ROUNDS = 12, 20, 3
Line = dict[str, Any]


@contextlib.contextmanager
def running(launcher: Launcher, way: str, nodes: int = 1) -> Iterator[Run]:
    flags = ["--local-nodes", str(nodes)] if nodes > 1 else []
    launcher = replace(
        launcher,
        command=[*launcher.command, *flags],
        script="workload_sharded.py",
        ranks_per_node=RANKS // nodes,
    )
    with harness.running(launcher, arguments=[way]) as run:
        yield run


def steps(run: Run, count: int, attempt: int = 0) -> list[list[Line]]:
    """The ranks' lines for each of the attempt's first steps, once it has made them."""
    deadline = time.monotonic() + harness.TIMEOUT_S
    while time.monotonic() < deadline and run.process.poll() is None:
        by_step: dict[int, list[Line]] = {}
        for line in map(json.loads, (run.directory / "steps.log").read_text().split("\n")[:-1]):
            if line["attempt"] == attempt:
                by_step.setdefault(line["step"], []).append(line)
        whole = [
            sorted(own, key=lambda line: line["rank"])
            for own in by_step.values()
            if len(own) == RANKS
        ]
        if len(whole) >= count:
            return whole[:count]
        time.sleep(0.2)
    raise RuntimeError(f"the job made no progress:\n{run.output()}")


def pace(run: Run) -> tuple[float, list[float]]:
    """The mean time of a step, and the longest stall of any rank in each."""
    made = steps(run, WARM_UP + STEPS + 1)[WARM_UP:]
    stalls = [max(line["stall"] for line in lines) for lines in made[1:]]
    return (made[-1][0]["at"] - made[0][0]["at"]) / STEPS, stalls


def restores(run: Run, loses_node: bool) -> list[tuple[float, float, int]]:
    """For each fault, how long the script waited for its state, the time from its first line until then, and the
    steps that were redone. The agent fetches and verifies while the script starts."""
    faults = []
    for attempt in range(ROUNDS):
        last = steps(run, 8 if attempt else WARM_UP + STEPS + 2, attempt)[-1][1]
        os.kill(parent(last["pid"]) if loses_node else last["pid"], signal.SIGKILL)
        first = steps(run, 2, attempt + 1)[0][1]
        faults.append((first["stall"], first["since_start"], last["step"] - first["step"] + 1))
    origins = {incident["restored_from"] for incident in run.report()["incidents"]}
    if origins != {"replica" if loses_node else "memory"}:
        raise RuntimeError(f"the state came from {origins}:\n{run.output()}")
    return faults


def held(run: Run) -> int:
    """The bytes in the first node's buffers."""
    files = Path(f"/proc/{parent(steps(run, 1)[0][0]['pid'])}/fd").iterdir()
    return sum(
        file.stat().st_blocks * 512 for file in files if "remuster-snapshot" in os.readlink(file)
    )


def copy_afresh(_rank: int) -> float:
    source = [b"x" * TENSOR_BYTES for _ in range(TENSORS // RANKS)]
    time.sleep(1 - time.time() % 1)
    began = time.monotonic()
    _copies = [bytearray(tensor) for tensor in source]
    return time.monotonic() - began


def transfer_by_tls(directory: str) -> float:
    key = f"{directory}/key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-keyout", key, "-out", key], check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if (sender := os.fork()) == 0:
            server, data = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), b"x" * RANK_BYTES
            server.load_cert_chain(key)
            server.wrap_socket(listener.accept()[0], server_side=True).sendall(data)
            os._exit(0)
        client = ssl.create_default_context(cafile=key)
        plain = socket.create_connection(listener.getsockname())
        with client.wrap_socket(plain, server_hostname="localhost") as stream:
            began, view = time.monotonic(), memoryview(bytearray(RANK_BYTES))
            while view:
                view = view[stream.recv_into(view) :]
            seconds = time.monotonic() - began
    os.waitpid(sender, 0)
    return seconds


def main() -> None:
    with running(harness.remuster("--snapshots", "off"), "snapshots") as run:
        plain, _ = pace(run)
    print(f"no snapshots: a step takes {plain:.3f} s")
    peers = {}
    for way in ("async_save", "tuned"):
        with running(harness.TORCHRUN, way) as run:
            stalls = sorted(pace(run)[1])[-STEPS // 5 :]
        peers[way] = median(stalls)
        print(f"{way}: a save stalls for {harness.spread(stalls)}")
    with multiprocessing.Pool(RANKS) as pool:
        copy = [max(pool.map(copy_afresh, range(RANKS))) for _ in range(ROUNDS)]
    with tempfile.TemporaryDirectory() as directory:
        transfer = [transfer_by_tls(directory) for _ in range(ROUNDS)]
    for nodes, peer, bare in (
        (1, "a copy into fresh memory", copy),
        (2, "a TLS transfer", transfer),
    ):
        with running(harness.remuster(), "snapshots", nodes) as run:
            step, stalls = pace(run)
            copies = held(run) / (RANK_BYTES * RANKS / nodes)
            waits, wholes, redone = map(list, zip(*restores(run, nodes > 1), strict=True))
        print(f"{nodes} nodes: a step takes {step:.3f} s, or {step / plain:.3f} times as long")
        ratios = ", ".join(f"{max(stalls) / stall:.3f} of {way}'s" for way, stall in peers.items())
        print(f"  stall {harness.spread(stalls)}; the longest is {ratios}")
        print(f"  a node holds {copies:.2f} times its own state")
        print(f"  {peer} takes {harness.spread(bare)}; steps redone: {redone}")
        for what, seconds in (("restoring", waits), ("the script's start with it", wholes)):
            print(
                f"  {what}: {harness.spread(seconds)}, ratio {median(seconds) / median(bare):.2f}"
            )


if __name__ == "__main__":
    main()
