"""A local server that speaks the Recover protocol, and a job of three pods that takes part."""

import os
import signal

from manager import Manager, call, dial, public_fault
from rig import free_port
from server_rig import HOLD, Server, task, volcano

EXIT = "changeStrategy exit [change_strategy]"
GPUS = {"nvidia.com/gpu": "2"}


def marks(strategies, **labels):
    enable = {"process-recover-enable": "on"} if strategies else {}
    return {"labels": enable | labels, "annotations": {"recover-strategy": strategies}}


class Recovering(Server):
    """Each pod has a node and two GPUs to itself, and so holds two ranks."""

    def __init__(self, site, style):
        super().__init__(site)
        self.style, self.address, self.managers = style, f"127.0.0.1:{free_port()}", []

    def serve(self, *flags, nodes=4):
        return self.with_nodes(nodes, "nvidia.com/gpu=2", "--recover-listen", self.address, *flags)

    def add(self, strategies, name="j", pods=3, resources=GPUS, spec=None, **labels):
        """Returns the job's id, as its pods are told that."""
        command = f'echo "$MINDX_TASK_ID $MINDX_SERVER_IP" > "$REMUSTER_POD.env"; {HOLD}'
        tasks = task("a", pods, command, resources)
        self.submit(volcano(name, tasks, metadata=marks(strategies, **labels), **spec or {}))
        for pod in range(pods):
            self.running(f"{name}-a-{pod}")
        self.reach(name, "Running")
        return (self.site / f"{name}-a-0.env").read_text().split(" ")[0]

    def manage(self, job, **options):
        self.managers.append(Manager(self.address, job, self.style, **options))
        return self.managers[-1]

    def begin(self, strategies, *flags, nodes=4, **options):
        return self.manage(self.serve(*flags, nodes=nodes).add(strategies, **options))

    def send(self, method, **fields):
        with dial(self.address) as channel:
            return call(channel, method, **fields)

    def ail(self, node, *arguments, **options):
        reply = self.send("SendPublicFault", **public_fault(node, *arguments, **options))
        assert reply.code == 0, reply.info

    def node(self, pod, run=1):
        return self.running(f"j-a-{pod}", run)[0]

    def pid(self, pod, run=1):
        return int(self.running(f"j-a-{pod}", run)[-1])

    def kill_pod(self, pod, run=1):
        os.kill(self.pid(pod, run), signal.SIGKILL)

    def counts(self, *expected):
        """Waits for each pod to have run this often."""
        for pod, count in enumerate(expected):
            self.running(f"j-a-{pod}", count)
        assert tuple(len(self.runs(f"j-a-{pod}")) for pod in range(len(expected))) == expected

    def incidents(self, count=1):
        """Once this many are over: the strategy of each, and those that failed before it."""

        def over():
            found = self.site.report("j")["incidents"]
            return len(found) >= count and found[-1]["downtime_ms"] is not None and found

        found = self.until(over, "the recovery to be over")
        return [(one["strategy"], *(own["strategy"] for own in one["tried"])) for one in found]
