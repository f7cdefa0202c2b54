"""Does a model service lose requests in faults, and what does its router cost beside nginx?

The last part needs nginx and wrk on PATH. Name parts to run only those: kills, freezes, errors, nginx.
"""

import contextlib
import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import harness
from base import until

KILLS = 100
FREEZES = 10
DEADLINE_S = 4
CLIENTS = 16
ROUNDS = 7
WORKLOAD = [sys.executable, "-SI", str(harness.HERE / "workload_service.py")]
NGINX = """\
daemon off; master_process {master}; worker_processes {workers}; pid {name}.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; keepalive_requests 100000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  {upstream}
  server {{ listen 127.0.0.1:{port}{reuse}; location / {{ {action} }} }}
}}
"""

Json = dict[str, Any]


class Service:
    def __init__(self, directory: Path, port: int) -> None:
        self.directory, self.port = directory, port
        self.env = {**os.environ, "REMUSTER_HOME": str(directory / "home")}

    def report(self) -> Json:
        result = subprocess.run(["remuster", "report", "--json"], env=self.env, capture_output=True)
        return dict(json.loads(result.stdout or "{}"))

    def healthy(self, faults: int = 0) -> Json:
        def found() -> Json | None:
            report = self.report()
            is_healthy = report and report["service"]["state"] == "healthy"
            return report if is_healthy and report["incident_count"] >= faults else None

        return until(found, "the service", every=0.02)

    def instances(self) -> list[int]:
        return [pod["pid"] for pod in self.healthy()["pods"] if pod["task"] != "router"]


@contextlib.contextmanager
def serving(
    stages: dict[str, list[str]], fields: Json | None = None, **spec: object
) -> Iterator[Service]:
    with tempfile.TemporaryDirectory() as name:
        service = Service(Path(name), harness.free_port())
        listed = [
            {"name": stage, "replicas": 2, "command": words, **(fields or {})}
            for stage, words in stages.items()
        ]
        heading = {"apiVersion": "remuster.dev/v1alpha1", "kind": "ModelService"}
        spec = {"listen": service.port, "stages": listed, **spec}
        text = json.dumps({**heading, "metadata": {"name": "bench"}, "spec": spec})
        Path(name, "service.json").write_text(text)
        run = subprocess.Popen(
            ["remuster", "run", "service.json"],
            cwd=name,
            env=service.env,
            stderr=subprocess.DEVNULL,
        )
        try:
            service.healthy()
            yield service
        finally:
            run.terminate()
            run.wait()


class Failure(NamedTuple):
    began: float
    ended: float
    cause: Exception | bytes


class Load:
    """Clients that each send a request `pause` after the last is answered, and check every reply."""

    def __init__(
        self, port: int, clients: int = CLIENTS, pause: float = 0, host: str = "127.0.0.1"
    ) -> None:
        self.host = host
        self.port, self.pause, self.over = port, pause, threading.Event()
        self.seconds: list[float] = []
        self.failed: list[Failure] = []
        self.wrong: list[bytes] = []
        self.threads = [threading.Thread(target=self.ask, args=[n]) for n in range(clients)]

    def __enter__(self) -> "Load":
        for thread in self.threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.over.set()
        for thread in self.threads:
            thread.join()

    def ask(self, client: int) -> None:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=60)
        while not self.over.wait(self.pause):
            body, began = b"%d-%d" % (client, random.getrandbits(64)), time.monotonic()
            try:
                connection.request("POST", "/", body)
                response = connection.getresponse()
                text = response.read()
            except (OSError, http.client.HTTPException) as error:
                self.failed.append(Failure(began, time.monotonic(), error))
                connection.close()
                continue
            self.seconds.append(time.monotonic() - began)
            if response.status != 200:
                self.failed.append(Failure(began, time.monotonic(), text))
            elif text != b"b(a(%s))" % body:
                self.wrong.append(text)

    def __str__(self) -> str:
        times = sorted(self.seconds)
        return (
            f"{len(times)} requests, {len(self.failed)} failed, {len(self.wrong)} wrong; median "
            f"{median(times) * 1e3:.0f} ms, slowest {times[-1] * 1e3:.0f} ms {self.failed[:3] or ''}"
        )


def strike(count: int, number: signal.Signals, **spec: object) -> None:
    dice = random.Random(1)
    with (
        serving({"a": WORKLOAD, "b": WORKLOAD}, None, **spec) as service,
        Load(service.port) as load,
    ):
        for fault in range(1, count + 1):
            pids = service.instances()
            time.sleep(dice.uniform(0, 0.3))
            os.kill(dice.choice(pids), number)
            incidents = service.healthy(fault)["incidents"]
        replays = sum(len(path.read_bytes()) for path in service.directory.glob("replays"))
    whole = [sum(incident["phases_ms"].values()) / 1e3 for incident in incidents]
    print(f"{count} times {number.name}: {load}")
    print(
        f"  {replays} replays, {len(incidents)} incidents, full strength after {harness.spread(whole)}"
    )


def fail_one(has_probe: bool) -> None:
    with serving(
        {"a": WORKLOAD, "b": WORKLOAD}, {"probe": "/health"} if has_probe else {}
    ) as service:
        (service.directory / f"dead-{service.instances()[0]}").touch()
        with Load(service.port) as load:
            time.sleep(60)
        share, incidents = len(load.failed) / len(load.seconds), service.report()["incident_count"]
    print(f"one of two instances answers 500, {'with a' if has_probe else 'with no'} probe:")
    print(
        f"  {len(load.failed)} of {len(load.seconds)} requests fail, {share:.3%}; {incidents} incidents"
    )


@contextlib.contextmanager
def nginx(directory: Path, backends: list[int], workers: int) -> Iterator[int]:
    port, servers = harness.free_port(), "".join(f"server 127.0.0.1:{own}; " for own in backends)
    text = NGINX.format(
        master="on",
        workers=workers,
        name=port,
        upstream=f"upstream all {{ least_conn; {servers} keepalive 256; keepalive_requests 100000000; }}",
        port=port,
        reuse=" reuseport",
        action='proxy_pass http://all; proxy_http_version 1.1; proxy_set_header Connection "";',
    )
    (directory / f"{port}.conf").write_text(text)
    process = subprocess.Popen(["nginx", "-p", directory, "-c", f"{port}.conf"])
    try:
        until((directory / f"{port}.pid").exists, "nginx")
        yield port
    finally:
        process.terminate()
        process.wait()


def wrk(port: int, connections: int) -> tuple[float, float]:
    """Requests a second, and their median latency in microseconds."""
    command = ["wrk", "-t1", f"-c{connections}", "-d3s", "--latency", f"http://127.0.0.1:{port}/"]
    text = subprocess.check_output(command, text=True)
    rate, latency = (
        re.search(r"Requests/sec: +(\S+)", text),
        re.search(r"50% +([\d.]+)(us|ms)", text),
    )
    if not (rate and latency) or "Non-2xx" in text or "Socket errors" in text:
        raise RuntimeError(text)
    return float(rate[1]), float(latency[1]) * (1 if latency[2] == "us" else 1e3)


def beside_nginx() -> None:
    if not (shutil.which("nginx") and shutil.which("wrk")):
        sys.exit("this part needs nginx and wrk, as from `apt-get install nginx-light wrk`")
    settings = {"master": "off", "workers": 1, "name": "$PORT", "port": "$PORT", "reuse": ""}
    text = NGINX.format(**settings, upstream="", action="return 200 'a small reply';")
    backend = ["sh", "-c", f'echo "{text}" >$PORT.conf; exec nginx -p . -c $PORT.conf']
    with serving({"a": backend}) as service, contextlib.ExitStack() as stack:
        backends = [int(path.stem) for path in service.directory.glob("*.conf")]
        ports = {"direct": backends[0], "remuster": service.port}
        for workers in (1, 2):
            peer = nginx(service.directory, backends, workers)
            ports[f"nginx, {workers} workers"] = stack.enter_context(peer)
        rates: dict[str, list[float]] = {name: [] for name in ports}
        latencies: dict[str, list[float]] = {name: [] for name in ports}
        for _ in range(ROUNDS):
            for name, port in ports.items():
                rates[name].append(wrk(port, 64)[0])
                latencies[name].append(wrk(port, 1)[1])
    rate = {name: median(own) for name, own in rates.items()}
    added = {name: median(own) - median(latencies["direct"]) for name, own in latencies.items()}
    for name in ports:
        spread = f"{min(rates[name]):.0f}-{max(rates[name]):.0f}"
        alone = f"{median(latencies[name]):.0f} us ({min(latencies[name]):.0f}-{max(latencies[name]):.0f})"
        print(f"{name:17} {rate[name]:7.0f} a second ({spread}); one at a time {alone}")
    peers = [name for name in ports if name.startswith("nginx")]
    print(
        f"throughput, against the better nginx: {rate['remuster'] / max(rate[p] for p in peers):.2f}"
    )
    print(
        f"added latency, against the better:    {added['remuster'] / min(added[p] for p in peers):.2f}"
    )


def main() -> None:
    parts = sys.argv[1:] or ["kills", "freezes", "errors", "nginx"]
    if "kills" in parts:
        strike(KILLS, signal.SIGKILL)
    if "freezes" in parts:
        strike(FREEZES, signal.SIGSTOP, requests={"deadline": DEADLINE_S})
    if "errors" in parts:
        fail_one(has_probe=True)
        fail_one(has_probe=False)
    if "nginx" in parts:
        beside_nginx()


if __name__ == "__main__":
    main()
