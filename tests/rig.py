"""Drives the built binary as a user would, in a directory and a home of the test's own."""

import contextlib
import itertools
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import base
import pytest
from browser import link_in

REMUSTER = shutil.which("remuster")
ROOT = Path(__file__).resolve().parent.parent
STORED = ROOT / "tests/fixtures"
# Only reached when a test fails, so it can be generous.
TIMEOUT_S = int(os.environ.get("REMUSTER_TEST_TIMEOUT_S", "300"))
# Below the ports that the kernel hands out, which any connection may take before the test binds one.
# Each worker has a band of its own, with gaps for jobs that also use the next few.
FIRST_PORT = 12_000 + 1_000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10)
PORTS = itertools.cycle(range(FIRST_PORT, FIRST_PORT + 1_000, 10))

# Importing these in each rank would take most of a short job's time.
PRELOAD = {"REMUSTER_PRELOAD": "torch,torch._dynamo"}

# Every script that a test writes starts with this.
PRELUDE = """\
import os, pathlib, signal, sys, time
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def mark(name, text=""):
    pathlib.Path(f"{name}.{os.getpid()}").write_text(str(text))
    os.replace(f"{name}.{os.getpid()}", name)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
def ready():
    mark(f"ready-{ATTEMPT}-{RANK}", os.getpid())
def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""

# Where Yama is on, a process must agree to be traced by one that is not its ancestor.
TRACEABLE = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1))\n"
SEIZE, INTERRUPT = 0x4206, 0x4207

# Gives `step()`, one step of real DDP training.
DDP = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
"""

# Says where it is, then runs until the test creates `go`.
PLACED = """\
mark(f"node-{ATTEMPT}-{RANK}", os.environ["REMUSTER_NODE"])
ready()
wait_for("go")
"""

# In a task, waits for the test to create `go`.
GATE = "until [ -e go ]; do sleep 0.02; done"

# Ends a shell as a scheduler may, which signals a job's processes in any order: it exits 0 of a
# signal that reaches its agent only afterwards.
SWEPT = (
    'setsid -f sh -c "touch armed; while kill -0 $$; do :; done; kill $PPID" >/dev/null 2>&1; '
    "until [ -e armed ]; do sleep 0.01; done; exit 0"
)


def counting(count, pause=0):
    """Tasks that print their number, and add it to `ran` with their node."""
    return [f"echo {n} $REMUSTER_NODE >> ran; sleep {pause}; echo {n}" for n in range(count)]


def until(condition, what="a condition"):
    return base.until(condition, what, every=0.02)


def need(name, *packages):
    return base.program(name, *packages) or pytest.skip(f"{name} is not installed")


def stat(pid):
    """The fields of a process, from its state on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def state(pid):
    """The letter that `ps` shows for a process, or None if it has gone."""
    with contextlib.suppress(OSError):
        letter = stat(pid)[0]
        return None if letter == "Z" else letter
    return None


def parent(pid):
    return int(stat(pid)[1])


def leads_a_group(pid):
    with contextlib.suppress(ProcessLookupError):
        return os.getpgid(pid) == pid
    return False


def signal_all(pids, number):
    """The end of one may have ended another before its turn."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def command_line(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().replace(b"\0", b" ").decode().strip()
    return ""


def free_port():
    for port in itertools.islice(PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError(f"no port is free from {FIRST_PORT} on")


def pick(record, *keys):
    return tuple(record[key] for key in keys)


def has_learned(job):
    """Whether an example has reached its last step, with a loss far below the 4.85 of a guess."""
    *_, step, _, loss = job.stdout.split()
    return step == "299:" and float(loss) < 2.7


def sign_in(tab, job):
    tab.open(job.until(lambda: link_in(job.stderr + job.stdout), "the link"))
    tab.sees("Jobs", "h1:visible")


class Site:
    def __init__(self, path):
        self.path = path / "work"
        self.path.mkdir()
        self.home = path / "home"
        self.jobs = []
        self.preloads = False
        # Added to each `remuster run`.
        self.flags = ()
        kept = {
            k: v for k, v in os.environ.items() if not k.startswith(("PET_", "REMUSTER_", "PYTHON"))
        }
        self.env = {**kept, "REMUSTER_HOME": str(self.home), "TMPDIR": str(path)}
        self.env["PATH"] = f"{Path(sys.executable).parent}:{kept['PATH']}"

    def __truediv__(self, name):
        return self.path / name

    def write(self, name, text):
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        (self / name).write_text(textwrap.dedent(text))
        return name

    def script(self, *parts, name="train.py"):
        if self.preloads and any(re.search(r"import .*\btorch\b", part) for part in parts):
            self.env.update(PRELOAD)
        return self.write(name, PRELUDE + "".join(map(textwrap.dedent, parts)))

    def install(self, name, text=""):
        """Put a module where a package manager would."""
        self.env["PYTHONPATH"] = str(self / "site-packages")
        self.write(f"site-packages/{name}.py", text)

    def call(self, *arguments, env=None, program=REMUSTER, **options):
        options = {"capture_output": True, "text": True, "errors": "replace", **options}
        command = [program, *map(str, arguments)]
        env = {**self.env, **(env or {})}
        return subprocess.run(
            command, cwd=self.path, env=env, timeout=TIMEOUT_S, check=False, **options
        )

    def spawn(self, *command):
        """Start a helper, which is killed at the end of the test."""
        return subprocess.Popen(
            list(map(str, command)), cwd=self.path, env=self.env, stdout=subprocess.PIPE
        )

    def trace(self, pid, *requests):
        """Start a tracer that makes these ptrace requests, and then does nothing more."""
        calls = f"[ctypes.CDLL(None).ptrace(request, {pid}, 0, 0) for request in {requests}]"
        tracer = self.spawn(
            "python", "-uc", f"import ctypes, time; print(any({calls})); time.sleep(600)"
        )
        assert tracer.stdout.readline() == b"False\n"
        return tracer

    def start(self, *arguments, env=None, prefix=(), verb="run", **options):
        arguments = (*self.flags, *arguments) if verb == "run" else arguments
        self.jobs.append(
            Job(self, [*prefix, REMUSTER, verb, *map(str, arguments)], env or {}, options)
        )
        return self.jobs[-1]

    def batch(self, commands, *flags, **options):
        """Starts these commands as the job `b`."""
        self.write("tasks.txt", "".join(f"{command}\n" for command in commands))
        return self.start("--name", "b", *flags, "tasks.txt", verb="batch", **options)

    def restore(self, name):
        """Makes the home one that an earlier version has left."""
        shutil.copytree(STORED / name, self.home)
        with contextlib.closing(sqlite3.connect(self.home / "remuster.db")) as database:
            database.executescript((self.home / "remuster.sql").read_text())

    def finish_stored(self, name, obstacle, *flags):
        """Runs a job of `tasks-1` again, now that its third task can succeed."""
        third = f'echo begun; [ "$MENDED" ] || {obstacle}'
        tasks = enumerate(["echo größe", r'printf "\377"', third, "echo last"])
        text = "".join(f"echo {number} >>$RAN; {task}\n" for number, task in tasks)
        env = {"RAN": str(self / "ran"), "MENDED": "1"}
        result = self.call("batch", "--name", name, *flags, "-", input=text, env=env)
        assert result.returncode == 0, result.stderr
        results = self.call("logs", name, "--results", text=False, errors=None).stdout
        assert results == "größe\n".encode() + b"\xffbegun\nlast\n"

    def holders(self, *texts):
        """The names of the home's files that have any of these. A live job's files come and go."""
        names = []
        for directory, _, files in os.walk(self.home):
            for name in files:
                with contextlib.suppress(FileNotFoundError):
                    path = Path(directory, name)
                    content = path.read_bytes() if path.is_file() else b""
                    names += [name] if any(text.encode() in content for text in texts) else []
        return names

    def lines(self, name):
        """The whole lines of a file that may not exist yet."""
        return (self / name).read_text().split("\n")[:-1] if (self / name).exists() else []

    def incidents(self, *keys):
        incidents = self.report()["incidents"]
        return [pick(i, *keys) if len(keys) > 1 else i[keys[0]] for i in incidents]

    def run(self, *arguments, code=0, **options):
        return self.start(*arguments, **options).wait(code)

    def report(self, *name):
        result = self.call("report", *name, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def health(self):
        """The state of each node, and of each device that is out of use."""
        rows = json.loads(self.call("nodes", "--json").stdout)
        return {"/".join(filter(None, pick(row, "name", "device"))): row["state"] for row in rows}

    def inject(self, *fault):
        result = self.call("inject", self.report()["name"], *fault)
        assert result.returncode == 0, result.stderr

    def incident(self):
        (incident,) = self.report()["incidents"]
        return incident

    def starts(self):
        return [
            "warm" if attempt["warm"] else "cold" for attempt in self.report()["attempt_history"]
        ]

    def processes(self, starting=""):
        """The live processes that this test has started, known by their working directory."""
        found = []
        for entry in Path("/proc").iterdir():
            with contextlib.suppress(OSError):
                if entry.name.isdigit() and (entry / "cwd").readlink() == self.path:
                    found.append(int(entry.name))
        return [pid for pid in found if command_line(pid).startswith(starting)]


class Client:
    """Calls a server from `self.site`, and checks each command's exit code."""

    def call(self, *arguments, code=0, **options):
        result = self.site.call(*arguments, **options)
        assert result.returncode == code, result.stderr
        return result

    def read(self, *arguments):
        return json.loads(self.call(*arguments, "--json").stdout)


class Job:
    def __init__(self, site, command, env, options):
        self.site = site
        self._files = [site.path.parent / f"{len(site.jobs)}.{name}" for name in ("out", "err")]
        with open(self._files[0], "wb") as out, open(self._files[1], "wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            self.process = subprocess.Popen(
                command, cwd=site.path, env={**site.env, **env}, **options
            )

    @property
    def stdout(self):
        return self._files[0].read_text(errors="replace")

    @property
    def stderr(self):
        return self._files[1].read_text(errors="replace")

    def until(self, condition, what="a condition"):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"the job ended before {what}:\n{self.stderr}"
            return value

        return until(met, what)

    def children(self, starting):
        """The launcher's own children whose command lines start so. There must be some."""
        found = []
        for pid in self.site.processes(starting):
            with contextlib.suppress(OSError):
                found += [pid] if parent(pid) == self.process.pid else []
        assert found, f"the launcher has no child that runs `{starting}`"
        return found

    def marked(self, name):
        self.until((self.site / name).exists, name)
        return (self.site / name).read_text()

    def ready(self, ranks=1, attempt=0):
        """The ranks' pids, once all have called `ready()`."""
        return [int(self.marked(f"ready-{attempt}-{rank}")) for rank in range(ranks)]

    def nodes(self, ranks, attempt=0):
        """The node of each rank of a script that runs `PLACED`."""
        self.ready(ranks, attempt)
        return [self.marked(f"node-{attempt}-{rank}") for rank in range(ranks)]

    def finish(self):
        (self.site / "go").touch()
        return self.wait()

    def wait(self, code=0):
        assert self.process.wait(TIMEOUT_S) == code, self.stderr
        return self
