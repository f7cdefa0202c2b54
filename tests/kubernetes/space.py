"""A namespace of a test's own, whose pods run in the test's directory."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor

from base import until
from cluster import on_host
from rig import Client

SLOT = {"example.com/slot": "1"}

# Says where it runs, and goes on until the test creates `go`, or `exit-` and its name with a code.
HOLD = """\
trap 'exit 143' TERM
echo "$REMUSTER_NODE" >> "$HOSTNAME.runs"; echo "hello from $HOSTNAME"
until [ -e go ]; do
  [ -s "exit-$HOSTNAME" ] && { code=`cat "exit-$HOSTNAME"`; rm "exit-$HOSTNAME"; echo bye; exit $code; }
  sleep 0.1
done"""


def crd(group, kind, plural, version, status):
    """As Volcano's do, it drops the fields of a status that it does not know."""
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    properties = {"spec": anything, "status": {"type": "object", "properties": status(anything)}}
    schema = {"openAPIV3Schema": {"type": "object", "properties": properties}}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{**served, "schema": schema}],
        },
    }


def job_status(anything):
    counts = ["pending", "running", "succeeded", "failed", "version", "retryCount", "minAvailable"]
    texts = {"type": "object", "additionalProperties": {"type": "string"}}
    return {
        **{name: {"type": "integer"} for name in counts},
        **{"state": texts, "controlledResources": texts},
        "conditions": {"type": "array", "items": anything},
    }


def documents(*objects):
    return "\n---\n".join(map(json.dumps, objects))


def group_status(anything):
    counts = {name: {"type": "integer"} for name in ("running", "succeeded", "failed")}
    return {
        **counts,
        "phase": {"type": "string"},
        "conditions": {"type": "array", "items": anything},
    }


POD_GROUPS = crd("scheduling.volcano.sh", "PodGroup", "podgroups", "v1beta1", group_status)
POD_GROUPS["spec"]["versions"][0]["subresources"] = {}
VOLCANO_CRDS = documents(
    crd("batch.volcano.sh", "Job", "jobs", "v1alpha1", job_status),
    POD_GROUPS,
)


def condition(owner, kind):
    conditions = owner.get("status", {}).get("conditions", [])
    return next((one for one in conditions if one["type"] == kind), {})


def connect_from(pid, connect):
    """Only one thread enters that process's network, and a socket stays where it was made."""

    def enter_and_connect():
        with open(f"/proc/{pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        return connect()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(enter_and_connect).result()


class Space(Client):
    def __init__(self, cluster, site, name):
        self.cluster, self.site, self.name = cluster, site, name
        self.undo = []
        site.env |= {**cluster.env, "REMUSTER_SERVER": "kubernetes"}
        cluster.add_namespace(name)

    def close(self):
        print(self.kubectl("get", "rjob,rsvc,pods,events", "-o", "wide"))
        for kind in ("vcjobs", "rjobs", "modelservices", "jobs", "pods"):
            self.cluster.delete(
                kind, self.name, gracePeriodSeconds=0, propagationPolicy="Background"
            )
        for undo in reversed(self.undo):
            undo()
        until(lambda: not self.pods(), "the pods to go")

    def kubectl(self, *words, **options):
        return self.cluster.kubectl("-n", self.name, *words, **options)

    def apply(self, *objects):
        return self.kubectl("apply", "-f", "-", text=documents(*objects))

    def apply_everywhere(self, *objects):
        """For what has no namespace, and so must be removed by itself."""
        self.apply(*objects)
        self.undo.append(
            lambda: self.kubectl("delete", "--wait=false", "-f", "-", text=documents(*objects))
        )

    def change_node(self, node, patch, undo):
        self.cluster.patch("nodes", "", node, patch)
        self.undo.append(lambda: self.cluster.patch("nodes", "", node, undo))

    def taints(self, node):
        spec = self.cluster.get("nodes", "", node)["spec"]
        return [(taint["key"], taint["effect"]) for taint in spec.get("taints", [])]

    def release_nodes(self, *nodes):
        """At the end of the test."""

        def release():
            for node in nodes:
                self.call("nodes", "release", node)
                until(lambda node=node: not self.taints(node), f"{node} to be untainted")

        self.undo.insert(0, release)

    def spec(self, command=HOLD, limits=None, container=None, **pod):
        command = ["sh", "-c", command] if isinstance(command, str) else command
        main = {"command": command, "resources": {"limits": limits or {}}, **(container or {})}
        return on_host(self.site.path, main, **{"terminationGracePeriodSeconds": 10, **pod})

    def task(
        self, name="a", replicas=1, command=HOLD, limits=None, container=None, pod=None, **fields
    ):
        spec = self.spec(command, limits, container, **(pod or {}))
        return {"name": name, "replicas": replicas, "template": {"spec": spec}, **fields}

    def job(self, name, *tasks, metadata=None, **spec):
        """Of plain pods, unless it is given `recovery`."""
        return {
            "apiVersion": "remuster.dev/v1alpha1",
            "kind": "Job",
            "metadata": {"name": name, "namespace": self.name, **(metadata or {})},
            "spec": {"tasks": list(tasks or [self.task()]), "recovery": False, **spec},
        }

    def volcano(self, name, *tasks, **spec):
        job = {**self.job(name, *tasks, **spec), "apiVersion": "batch.volcano.sh/v1alpha1"}
        del job["spec"]["recovery"]
        return job

    def guest(self, name, annotations=None, labels=None, scheduler="remuster", limits=None, **spec):
        """Creates a pod that is nobody's."""
        metadata = {"name": name, "annotations": annotations or {}, "labels": labels or {}}
        spec = self.spec(
            limits=limits, **{"schedulerName": scheduler, "restartPolicy": "Never", **spec}
        )
        return self.cluster.create("pods", self.name, {"metadata": metadata, "spec": spec})

    def get(self, name, kind="rjobs"):
        return self.cluster.get(kind, self.name, name)

    def status(self, name):
        return self.get(name).get("status", {})

    def reach(self, name, phase, **fields):
        wanted = {"phase": phase, **fields}.items()
        return until(
            lambda: wanted <= (status := self.status(name)).items() and status,
            f"{name} to be {phase}",
        )

    def says(self, name, text):
        return until(
            lambda: text in (status := self.status(name)).get("message", "") and status, text
        )

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.cluster.list("pods", self.name)}

    def uids(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.pods().items()}

    def nodes(self):
        """Of the pods that are bound, and not on their way out."""
        staying = [
            pod for pod in self.pods().values() if "deletionTimestamp" not in pod["metadata"]
        ]
        return {
            pod["metadata"]["name"]: pod["spec"]["nodeName"]
            for pod in staying
            if "nodeName" in pod["spec"]
        }

    def node_of(self, pod):
        return until(lambda: self.nodes().get(pod), f"{pod} to be bound")

    def why_waiting(self, pod, text=""):
        def verdict():
            found = condition(self.get(pod, "pods"), "PodScheduled")
            return found.get("status") == "False" and text in found["message"] and found

        return until(verdict, f"{pod} to wait")

    def event(self, reason, text=""):
        def found():
            events = self.cluster.list("events", self.name, f"fieldSelector=reason%3D{reason}")
            return next((event for event in events if text in event["message"]), None)

        return until(found, f"an Event {reason}")

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.cluster.call("POST", self.cluster.path("pods", self.name, f"{pod}/eviction"), eviction)

    def runs(self, pod):
        path = self.site / f"{pod}.runs"
        return path.read_text().split() if path.exists() else []

    def running(self, pod, run=1):
        return until(lambda: self.runs(pod)[run - 1 :], f"run {run} of {pod}")[0]

    def exit(self, pod, code):
        self.site.write(f"exit-{pod}", str(code))

    def release(self):
        (self.site / "go").touch()

    def report(self, name):
        return self.read("report", f"{self.name}/{name}")

    def incidents(self, name, *keys):
        return [tuple(one[key] for key in keys) for one in self.report(name)["incidents"]]

    def set_queues(self, text):
        self.call("queues", "--apply", "-", input=text)
        self.undo.append(lambda: self.call("queues", "--apply", "-", input=OPEN_QUEUES))


OPEN_QUEUES = """\
partitions:
  - name: default
    placementrules: [{name: provided, create: true}]
    queues: [{name: root, submitacl: "*", queues: [{name: default}]}]
"""
