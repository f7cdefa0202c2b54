"""Runs `remuster server` in a test's site, and writes the files that it is given."""

import json
import signal
import urllib.error
import urllib.request

from rig import REMUSTER, Client, Job

# Says that it runs, and goes on until the test creates `go`, or `go-` and the name of its job.
HOLD = (
    'echo "$REMUSTER_NODE $CUDA_VISIBLE_DEVICES $$" >> "$REMUSTER_POD.runs"; '
    'until [ -e go -o -e "go-$REMUSTER_JOB" -o -e "go-$REMUSTER_POD" ]; do sleep 0.02; done'
)


def task(name="a", replicas=1, command=HOLD, resources=None, pod=None, container=None, **fields):
    main = {"name": "main", "command": ["sh", "-c", command], **(container or {})}
    if resources:
        main["resources"] = {"requests": resources}
    template = {"spec": {"containers": [main], **(pod or {})}}
    return {"name": name, "replicas": replicas, "template": template, **fields}


def volcano(name, *tasks, metadata=None, **spec):
    return {
        "apiVersion": "batch.volcano.sh/v1alpha1",
        "kind": "Job",
        "metadata": {"name": name, **(metadata or {})},
        "spec": {"tasks": list(tasks or [task()]), **spec},
    }


def own(name, *tasks, **spec):
    return {**volcano(name, *tasks, **spec), "apiVersion": "remuster.dev/v1alpha1"}


def batch(name, *groups, spec=None, metadata=None, **settings):
    job = own(name, metadata=metadata, batch={"tasks": list(groups), **settings})
    del job["spec"]["tasks"]
    job["spec"].update(spec or {})
    return job


def queues(*children, **partition):
    root = {"name": "root", "submitacl": "*", "queues": list(children), **partition.pop("root", {})}
    return json.dumps({"partitions": [{"name": "default", "queues": [root], **partition}]})


class Server(Client):
    def __init__(self, site):
        self.site = site

    def start(self, *flags, program=REMUSTER, **options):
        self._flags = flags
        command = [program, "server", "--listen", "127.0.0.1:0", *map(str, flags)]
        self.job = Job(self.site, command, options.pop("env", {}), options)
        self.site.jobs.append(self.job)
        self.job.until(lambda: "the token is in" in self.job.stderr, "the server")
        self.url = (self.site.home / "server").read_text().strip()
        self.token = (self.site.home / "token").read_text().strip()
        return self

    def with_nodes(self, count, resources, *flags):
        return self.start("--local-nodes", count, "--node-resources", resources, *flags)

    def kill(self, number=signal.SIGKILL):
        self.job.process.send_signal(number)
        self.job.process.wait()

    def again(self, **options):
        return self.start(*self._flags, **options)

    def submit(self, *jobs, code=0, flags=(), **options):
        text = "\n---\n".join(map(json.dumps, jobs))
        return self.call("submit", *flags, "-", input=text, code=code, **options)

    def wait(self, name, code=0):
        self.call("wait", name, code=code)
        return self.site.report(name)

    def until(self, condition, what="a condition"):
        return self.job.until(condition, what)

    def reach(self, name, phase):
        self.until(lambda: self.site.report(name)["phase"] == phase, f"{name} to be {phase}")
        return self.site.report(name)

    def runs(self, pod):
        """The node, the GPUs if any, and the pid of each run of a pod that runs `HOLD`."""
        return [line.split() for line in self.site.lines(f"{pod}.runs")]

    def running(self, pod, run=1):
        self.until(lambda: len(self.runs(pod)) >= run, f"run {run} of {pod}")
        return self.runs(pod)[run - 1]

    def release(self, name=None):
        (self.site / (f"go-{name}" if name else "go")).touch()

    def open(self, path, body=None, token=None, method=None):
        """A POST if there is a body. An answer of any status is returned."""
        token = self.token if token is None else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        method = method and method.upper()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            return opener.open(request, timeout=120)
        except urllib.error.HTTPError as refusal:
            return refusal

    def ask(self, path, body=None, token=None, method=None):
        with self.open(path, body, token, method) as answer:
            text = answer.read().decode()
            is_json = answer.headers["Content-Type"] == "application/json"
            return answer.status, json.loads(text) if is_json else text
