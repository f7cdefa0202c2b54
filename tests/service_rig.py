"""Runs a model service of `instance.py`, and calls it as its clients would."""

import contextlib
import http.client
import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rig import ROOT, TIMEOUT_S, free_port, pick, until

INSTANCE = [sys.executable, "-SI", str(ROOT / "tests/instance.py")]
GPU = {"nvidia.com/gpu": 1}


def stage(name="a", replicas=2, **fields):
    return {"name": name, "replicas": replicas, "command": INSTANCE, **fields}


def model_service(name, *stages, **spec):
    return {
        "apiVersion": "remuster.dev/v1alpha1",
        "kind": "ModelService",
        "metadata": {"name": name},
        "spec": {"stages": list(stages or [stage()]), **spec},
    }


def resource_file(nodes):
    """Of the Graph Engine, from each node's address and its devices."""

    def node(number, address, devices):
        items = [{"item_id": at, "device_id": own, "ipaddr": ""} for at, own in enumerate(devices)]
        own = {"node_id": number, "node_type": "box", "ipaddr": address, "port": 2509}
        return {**own, "item_list": items}

    listed = [node(number, *entry) for number, entry in enumerate(nodes.items())]
    return json.dumps({"cluster": [{"cluster_nodes": listed}]})


class Reply(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage

    @property
    def error(self):
        return self.status, json.loads(self.text)["error"]["type"]


class Client:
    def __init__(self, host, port):
        self.host, self.port = host, port

    def connect(self, timeout=TIMEOUT_S):
        return http.client.HTTPConnection(self.host, self.port, timeout=timeout)

    def open(self, body="x", path="/", method="POST", headers=None, timeout=TIMEOUT_S, **actions):
        """`actions` say what each stage is to do."""
        connection = self.connect(timeout)
        wishes = {f"{name}-Do": action for name, action in actions.items()}
        connection.request(method, path, body, {**wishes, **(headers or {})})
        return connection.getresponse()

    def ask(self, *arguments, **options):
        with self.open(*arguments, **options) as response:
            return Reply(response.status, response.read().decode(), response.headers)

    def later(self, *arguments, **options):
        return ThreadPoolExecutor(1).submit(self.ask, *arguments, **options)

    @contextlib.contextmanager
    def under_load(self, form="a({})"):
        """Every reply meanwhile must be right, and some come before and after."""
        wrong, count, over = [], [0], threading.Event()

        def client(name):
            while not over.is_set():
                body = f"{name}-{count[0]}"
                try:
                    reply = self.ask(body)[:2]
                except (OSError, http.client.HTTPException) as error:
                    reply = error
                if reply != (200, form.format(body)):
                    wrong.append(reply)
                count[0] += 1
                over.wait(0.005)

        def progress():
            goal = count[0] + 10
            until(lambda: count[0] >= goal, "replies")

        with ThreadPoolExecutor(3) as pool:
            clients = [pool.submit(client, name) for name in "pqr"]
            try:
                progress()
                yield
                progress()
            finally:
                over.set()
        assert [client.result() for client in clients] == [None] * 3
        assert wrong == [], wrong


class Service(Client):
    def __init__(self, site, *stages, name="s", **spec):
        super().__init__("127.0.0.1", free_port())
        self.site, self.name = site, name
        self.manifest = model_service(name, *stages, listen=f"127.0.0.1:{self.port}", **spec)

    def start(self, *flags):
        """In the foreground."""
        self.site.write(f"{self.name}.json", json.dumps(self.manifest))
        self.job = self.site.start(*flags, f"{self.name}.json")
        return self

    def run(self, *flags):
        self.start(*flags).job.until(lambda: "healthy on" in self.job.stderr, "the service")
        return self

    def submit(self, server, healthy=True):
        self.job = server
        server.submit(self.manifest)
        if healthy:
            server.call("wait", "--healthy", self.name)
        return self

    def report(self):
        return self.site.report(self.name)

    def state(self):
        return self.report()["service"]["state"]

    def reach(self, state, faults=None):
        """With this many incidents, if that is given."""

        def reached():
            report = self.report()
            is_counted = faults is None or len(report["incidents"]) >= faults
            return is_counted and report["service"]["state"] == state and report

        report = self.job.until(reached, f"{self.name} to be {state}")
        assert faults in (None, len(report["incidents"])), report["incidents"]
        return report

    def pods(self, field="pid"):
        """By their names without the service's."""
        return {pod["name"][len(self.name) + 1 :]: pod[field] for pod in self.report()["pods"]}

    def worker(self):
        """The pid of the process that routes."""
        keeper = self.pods()["router-0"]
        return int(Path(f"/proc/{keeper}/task/{keeper}/children").read_text())

    def kill(self, pod, number=signal.SIGKILL):
        os.kill(self.pods()[pod], number)

    def incidents(self, *keys):
        return [pick(incident, *keys) for incident in self.report()["incidents"]]

    def holders(self, count=1):
        """The pod and the pid of each instance that has got a request with an action."""
        self.job.until(lambda: len(self.site.lines("seen")) >= count, f"{count} requests")
        return [(pod, int(pid)) for pod, pid in map(str.split, self.site.lines("seen"))]
