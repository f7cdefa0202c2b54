"""Does a service that loads for 20 s fail a request in a rolling update and two drains on Kubernetes? Needs root."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
from base import until
from cluster import Cluster, Json, on_host
from service import Load

LOAD_S = 20


def manifest(directory: Path, version: str) -> str:
    def stage(name: str, load_s: int) -> Json:
        env = [{"name": "VERSION", "value": version}, {"name": "LOAD_S", "value": str(load_s)}]
        main = {
            "command": [sys.executable, "-SI", str(harness.HERE / "workload_service.py")],
            "env": env,
        }
        return {"name": name, "replicas": 2, "template": {"spec": on_host(directory, main)}}

    heading = {
        "apiVersion": "remuster.dev/v1alpha1",
        "kind": "ModelService",
        "metadata": {"name": "s"},
    }
    return json.dumps(
        {**heading, "spec": {"listen": 80, "stages": [stage("a", LOAD_S), stage("b", LOAD_S)]}}
    )


def run_clients(address: str) -> None:
    """This runs in a node's network, where a Service's address works, until its input ends."""
    with Load(80, host=address) as load:
        sys.stdin.read()
    print(load)
    sys.exit(bool(load.failed or load.wrong))


def main() -> None:
    cluster = Cluster()
    with cluster.running(3), tempfile.TemporaryDirectory() as name:
        cluster.install(replicas=2)
        env = {**os.environ, **cluster.env, "REMUSTER_SERVER": "kubernetes"}

        def roll_out(version: str) -> None:
            cluster.kubectl("apply", "-f", "-", text=manifest(Path(name), version))
            subprocess.run(["remuster", "wait", "--healthy", "s"], env=env, check=True)

        roll_out("1")
        address = cluster.list("services", "default", "fieldSelector=metadata.name=s")[0]["spec"][
            "clusterIP"
        ]
        inside = ["nsenter", "-n", "-t", (cluster.state / "node1.pid").read_text().split()[0]]
        until(
            lambda: (
                not subprocess.run(
                    [*inside, "curl", "-sfo", "/dev/null", "--noproxy", "*", "-dx", address]
                ).returncode
            )
        )
        clients = subprocess.Popen(
            [*inside, sys.executable, __file__, address], stdin=subprocess.PIPE
        )
        began = time.monotonic()
        roll_out("2")
        updated = time.monotonic()
        for node in ("node2", "node3"):
            cluster.kubectl(
                "drain", node, "--ignore-daemonsets", "--delete-emptydir-data", "--force"
            )
        subprocess.run(["remuster", "wait", "--healthy", "s"], env=env, check=True)
        print(
            f"the update takes {updated - began:.0f} s, and the two drains {time.monotonic() - updated:.0f} s"
        )
        clients.communicate()
    sys.exit(clients.returncode)


if __name__ == "__main__":
    run_clients(sys.argv[1]) if sys.argv[1:] else main()
