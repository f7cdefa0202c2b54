"""Starts the cluster of `kubernetes.sh`, installs the chart on it, and calls its API."""

import contextlib
import http.client
import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from base import CACHE, ROOT, TIMEOUT_S, Testbed, until

IMAGE = "localhost/remuster:1"
ACCOUNT = "system:serviceaccount:remuster:remuster"
PORT = 16443

Json = dict[str, Any]
Objects = list[Json]

GROUPS = {
    "rjobs": "/apis/remuster.dev/v1alpha1",
    "modelservices": "/apis/remuster.dev/v1alpha1",
    "vcjobs": "/apis/batch.volcano.sh/v1alpha1",
    "podgroups": "/apis/scheduling.volcano.sh/v1beta1",
    "leases": "/apis/coordination.k8s.io/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "priorityclasses": "/apis/scheduling.k8s.io/v1",
    "jobs": "/apis/batch/v1",
}


def on_host(directory: Path, container: Json, **spec: Any) -> Json:
    """The spec of a pod that runs this machine's programs and Python, in `directory`."""
    paths = dict.fromkeys(["/usr", sys.prefix, sys.base_prefix, str(ROOT), str(directory)])
    mounts = [{"name": f"host{at}", "mountPath": path} for at, path in enumerate(paths)]
    volumes = [{"name": one["name"], "hostPath": {"path": one["mountPath"]}} for one in mounts]
    search = {"name": "PATH", "value": f"{sys.prefix}/bin:/usr/bin:/usr/sbin"}
    main = {
        "name": "main",
        "image": "localhost/host:1",
        "workingDir": str(directory),
        **container,
        "env": [search, *container.get("env", [])],
        "volumeMounts": [*mounts, *container.get("volumeMounts", [])],
    }
    return {**spec, "containers": [main], "volumes": [*volumes, *spec.get("volumes", [])]}


class Refused(Exception):
    pass


class Cluster(Testbed):
    def __init__(self) -> None:
        super().__init__("kubernetes")
        self.api_starts: list[tuple[datetime, datetime]] = []
        self.needs["cgroup v1"] = Path("/sys/fs/cgroup/memory").is_dir()
        self.needs["micromamba"] = bool(shutil.which("micromamba"))
        self.state = self.directory / "state"
        self.audit_log = self.directory / "log/audit.log"
        self.env = {
            "KUBECONFIG": str(self.state / "kubeconfig"),
            "KUBECACHEDIR": str(self.state / "cache"),
        }
        self.host = "10.210.0.253"

    def tool(self, *words: object, text: str = "") -> "subprocess.CompletedProcess[str]":
        """Runs kubectl or helm, with `text` as its input."""
        command = [str(self.directory / "tools/bin" / str(words[0])), *map(str, words[1:])]
        env = {**os.environ, **self.env}
        return subprocess.run(command, env=env, input=text, capture_output=True, text=True)

    def kubectl(self, *words: object, text: str = "") -> str:
        result = self.tool("kubectl", *words, text=text)
        if result.returncode:
            raise Refused(result.stderr)
        return result.stdout

    def build_image(self) -> None:
        """As the Dockerfile's: the binary and its libraries, with no shell."""
        binary = shutil.which("remuster") or "remuster"
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            root.chmod(0o755)
            (root / "usr/local/bin").mkdir(parents=True)
            subprocess.run(["strip", "-o", root / "usr/local/bin/remuster", binary], check=True)
            for library in re.findall(r"/\S+", subprocess.check_output(["ldd", binary], text=True)):
                (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(library, root / library[1:])
            self.script("image", "remuster", root)

    def install(self, **values: object) -> None:
        """Installs the chart in a namespace that admits only the least privileged pods."""
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create("namespaces", "", {"metadata": {"name": "remuster", "labels": labels}})
        self.build_image()
        words = ["install", "remuster", ROOT / "charts/remuster", "-n", "remuster", "-f", "-"]
        result = self.tool("helm", *words, text=json.dumps({"image": IMAGE, **values}))
        if result.returncode:
            raise Refused(result.stderr)
        self.leader()

    def leader(self, other_than: str = "") -> Json:
        """The pod that leads, once its Service leads there."""

        def found() -> Json | None:
            pods = self.list("pods", "remuster", "labelSelector=remuster.dev/leader")
            health = "/api/v1/namespaces/remuster/services/remuster:api/proxy/v1/jobs"
            ready = len(pods) == 1 and pods[0]["metadata"]["name"] != other_than
            return pods[0] if ready and self.send("GET", health)[0] == 401 else None

        return until(found, "a leader")

    def connect(self) -> http.client.HTTPSConnection:
        context = ssl.create_default_context(cafile=self.state / "ca.crt")
        context.load_cert_chain(self.state / "admin.crt", self.state / "admin.key")
        return http.client.HTTPSConnection("127.0.0.1", PORT, context=context, timeout=TIMEOUT_S)

    def send(self, method: str, path: str, body: object = None) -> tuple[int, bytes]:
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        with contextlib.closing(self.connect()) as connection:
            data = None if body is None else json.dumps(body)
            connection.request(method, path, data, {"Content-Type": media})
            answer = connection.getresponse()
            return answer.status, answer.read()

    def call(self, method: str, path: str, body: object = None) -> Json:
        """What is not found is empty."""
        status, text = self.send(method, path, body)
        if status == 404 and method in ("GET", "DELETE"):
            return {}
        if status >= 300:
            raise Refused(text.decode())
        return dict(json.loads(text))

    @staticmethod
    def path(kind: str, namespace: str, name: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        plural = "jobs" if kind in ("rjobs", "vcjobs") else kind
        return f"{GROUPS.get(kind, '/api/v1')}{scope}/{plural}" + (f"/{name}" if name else "")

    def get(self, kind: str, namespace: str, name: str) -> Json:
        return self.call("GET", self.path(kind, namespace, name))

    def list(self, kind: str, namespace: str, query: str = "") -> Objects:
        return list(self.call("GET", f"{self.path(kind, namespace)}?{query}").get("items", []))

    def create(self, kind: str, namespace: str, body: Json) -> Json:
        return self.call("POST", self.path(kind, namespace), body)

    def patch(self, kind: str, namespace: str, name: str, body: Json) -> Json:
        return self.call("PATCH", self.path(kind, namespace, name), body)

    def delete(self, kind: str, namespace: str, name: str = "", **options: object) -> None:
        self.call("DELETE", self.path(kind, namespace, name), options)

    def add_namespace(self, name: str) -> None:
        self.create("namespaces", "", {"metadata": {"name": name}})
        until(lambda: self.get("serviceaccounts", name, "default"), "the service account")

    def scale_operator(self, count: int) -> None:
        self.kubectl("scale", "-n", "remuster", "deployment/remuster", f"--replicas={count}")
        if count:
            self.leader()
        else:
            until(lambda: not self.list("pods", "remuster"), "the operator to stop")

    def start_api(self) -> None:
        """Starts the API server again, and waits until it is ready."""
        began = datetime.now(timezone.utc)
        self.script("start-api")
        self.api_starts.append((began, datetime.now(timezone.utc)))

    def audit_arguments(self) -> str:
        """For `APISERVER_ARGS`, so that `writes` can tell."""
        verbs = ["create", "update", "patch", "delete", "deletecollection"]
        binds = [{"resources": ["pods/binding"]}]
        rules: Objects = [{"users": [ACCOUNT], "verbs": verbs}, {"resources": binds}]
        policy = {
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata", **rule} for rule in rules],
        }
        path = CACHE / "audit-policy.json"
        path.write_text(json.dumps(policy))
        return f"--audit-policy-file={path} --audit-log-path={self.audit_log}"

    def writes(self, offset: int = 0) -> Objects:
        """All that the operator's account has written or tried to, and everybody's binds."""
        with self.audit_log.open() as log:
            log.seek(offset)
            return [json.loads(line) for line in log if line.endswith("\n")]

    def refused_writes(self) -> Objects:
        """Leaves out those to an API server that was not ready, which may refuse anybody."""

        def is_early(write: Json) -> bool:
            at = datetime.strptime(write["requestReceivedTimestamp"], "%Y-%m-%dT%H:%M:%S.%f%z")
            return any(began <= at <= ready for began, ready in self.api_starts)

        return [
            write
            for write in self.writes()
            if write["annotations"]["authorization.k8s.io/decision"] != "allow"
            and not is_early(write)
        ]
