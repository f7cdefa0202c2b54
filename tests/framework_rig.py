"""Runs the scripts in `frameworks`, and reads what they leave behind."""

import collections
import itertools
import json
import signal

from rig import ROOT, parent, signal_all

# What each script would otherwise import in every rank.
PRELOADS = {
    "trainer": "transformers.trainer,transformers.models.gpt2.modeling_gpt2",
    "lightning": "lightning",
    "accelerate": "accelerate,datasets",
    "loop": "torch.distributed.fsdp,torch.distributed.optim,torch.distributed.checkpoint",
}


def kills(*moments, what="SIGKILL"):
    """Faults at each `(point, step)`, which take turns between the first two ranks."""
    return [[point, step, number % 2, what] for number, (point, step) in enumerate(moments)]


class Script:
    def __init__(self, site, name):
        self.site = site
        self.path = ROOT / f"tests/frameworks/with_{name}.py"
        site.env["REMUSTER_PRELOAD"] = f"torch,torch._dynamo,{PRELOADS[name]}"
        # The number of threads changes the last bits of a result.
        site.env["OMP_NUM_THREADS"] = "1"

    def start(self, *flags, snapshots=1, prefix=(), env=None, **options):
        words = ["--snapshots", snapshots, *flags, self.path, json.dumps(options)]
        self.job = self.site.start(*words, prefix=prefix, env=env)
        return self.job

    def run(self, *flags, code=0, **options):
        return self.start(*flags, **options).wait(code)

    def lines(self):
        return list(map(json.loads, self.site.lines("steps.log")))

    def pause_at(self, number):
        """Waits until the fault with this number, which is a `wait`, has come."""
        self.job.marked(f"fault-{number}")

    def go(self, number):
        (self.site / f"go-{number}").touch()

    def agent(self, rank=0):
        return parent([line["pid"] for line in self.lines() if line["rank"] == rank][-1])

    def lose_agents(self, *ranks):
        """Kills the agents of these ranks, or of all, at the same instant."""
        agents = {self.agent(rank) for rank in ranks or {line["rank"] for line in self.lines()}}
        for number in (signal.SIGSTOP, signal.SIGKILL):
            signal_all(agents, number)

    def first_steps(self):
        """The first step that each attempt has finished."""
        first = {}
        for line in self.lines():
            first.setdefault(line["attempt"], line["step"])
        return list(first.values())

    def redone_max(self):
        """The most steps that one restart has made again."""
        steps = collections.defaultdict(list)
        for line in self.lines():
            steps[line["attempt"]].append(line["step"])
        attempts = list(steps.values())
        return max(max(one) - min(other) + 1 for one, other in itertools.pairwise(attempts))

    def results(self):
        found = [json.loads(path.read_text()) for path in sorted(self.site.path.glob("final-*"))]
        assert found
        return found

    def origins(self):
        return self.site.incidents("restored_from")
