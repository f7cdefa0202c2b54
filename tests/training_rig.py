"""Runs `trainee.py`, and reads what it leaves behind."""

import collections
import json
import signal

from rig import PRELOAD, ROOT, pick

TRAINEE = ROOT / "tests/trainee.py"
SAVING = {"checkpoint_dir": "ckpt", "checkpoint_every": 10}
DIE = "die()"

# Each step adds `RATE` to the one weight, so its value shows whose steps it has had, and how many.
COUNTING = """\
import torch, torch.distributed as dist, remuster
RATE = float(os.environ.get("RATE", 1))
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
def step(wrapper=model):
    optimizer.zero_grad(); (-wrapper(torch.ones(1))).sum().backward(); optimizer.step()
def saving(every=10, **options):
    return remuster.State(model=model, optimizer=optimizer, checkpoint_dir="ckpt", checkpoint_every=every, **options)
def written(step, kind="step"):
    wait_for(f"ckpt/{kind}-{step:09d}")
"""


def install(site):
    """Scripts that remuster does not start need the package from somewhere."""
    site.env["PYTHONPATH"] = str(ROOT / "python")


def saved_weights(site, kind="step"):
    """The weight of `COUNTING` in each checkpoint, by step."""
    import torch

    paths = sorted(site.path.glob(f"ckpt/{kind}-*/state.pt"))
    return {state["step"]: state["model"]["weight"].item() for state in map(torch.load, paths)}


class Trainer:
    def __init__(self, site, undisturbed):
        self.site = site
        # The number of threads changes the last bits of a result.
        site.env.update(PRELOAD, OMP_NUM_THREADS="1")
        self._undisturbed = undisturbed

    def start(self, *flags, prefix=(), **options):
        words = ["--max-restarts", 20, *flags, TRAINEE, json.dumps(options)]
        self.job = self.site.start(*words, prefix=prefix)
        return self.job

    def call(self, *command, **options):
        """Runs it under something other than remuster."""
        return self.site.call(*command[1:], TRAINEE, json.dumps(options), program=command[0])

    def lines(self):
        return list(map(json.loads, self.site.lines("steps.log")))

    def reach(self, step, **where):
        """Waits for a rank to finish this step or a later one."""

        def matches(line):
            return line["step"] >= step and where.items() <= line.items()

        return self.job.until(lambda: next(filter(matches, self.lines()), None), f"step {step}")

    def pids(self, rank):
        return list(dict.fromkeys(line["pid"] for line in self.lines() if line["rank"] == rank))

    def repeats(self):
        """How many steps were finished again after every rank had finished them."""
        counts = collections.Counter(pick(line, "step", "rank") for line in self.lines())
        least = collections.defaultdict(list)
        for (step, _), count in counts.items():
            least[step].append(count)
        return sum(min(counts) - 1 for counts in least.values())

    def results(self):
        return [json.loads(path.read_text()) for path in sorted(self.site.path.glob("final-*"))]

    def expected(self, ranks=3, **options):
        return self._undisturbed(ranks, **options).results()

    def losses(self):
        return {pick(line, "step", "rank", "loss") for line in self.lines()}

    def is_exact_so_far(self, **options):
        """Ends a long run early. Each loss depends on all the state that the step began with."""
        step = self.lines()[-1]["step"] + 3
        if self.job.process.poll() is None:
            self.reach(step)
            self.job.process.send_signal(signal.SIGINT)
            self.job.wait(130)
        return self.losses() <= self._undisturbed(3, **options).losses()

    def is_exact(self, ranks=3, **options):
        """Whether every rank ended with the weights, buffers and losses of a run with no fault."""
        return self.results() == self.expected(ranks, **options)

    def incidents(self, *keys):
        return self.site.incidents(*keys)

    def recovered(self, count):
        """Waits until the job is back from this many incidents."""
        self.job.until(lambda: sum(ms is not None for ms in self.incidents("downtime_ms")) >= count)

    def checkpoints(self):
        return [int(path.name[5:]) for path in sorted((self.site / "ckpt").glob("step-*"))]
