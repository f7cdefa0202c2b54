"""A directory of checkpoints belongs to one live job, whoever launches it and wherever it runs."""

import json
import os
import signal
import subprocess
import time

import pytest
from rig import Job, signal_all, state, until
from training_rig import COUNTING, install, saved_weights

pytestmark = pytest.mark.usefixtures("preloading", "without_snapshots")

# The job `NAME` stops at step `HOLD` until `NAME-on` exists, and then dies once if `DIES` is set. Its
# restart stops before the training function until `NAME-back` exists.
SCRIPT = """
    NAME, HOLD = sys.argv[1], int(sys.argv[2])
    if os.path.exists(f"{NAME}-died"):
        mark(f"{NAME}-away"); wait_for(f"{NAME}-back")
    state = saving(5)
    @remuster.recoverable(state, backend="gloo")
    def train():
        for number in state.steps(int(os.environ.get("STEPS", 20))):
            if number == HOLD and not os.path.exists(f"{NAME}-died"):
                number >= 5 and written(number // 5 * 5)
                mark(f"{NAME}-held", os.getpid()); wait_for(f"{NAME}-on")
                "DIES" in os.environ and (mark(f"{NAME}-died"), die())
            step()
        print(model.weight.item())
    train()
"""
ALONE = {"RANK": "0", "TORCHELASTIC_RESTART_COUNT": "0"}
# No process outside can be seen from there, as none on another machine can.
ELSEWHERE = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
LAUNCHERS = {
    "remuster": ("remuster", "run"),
    "python": ("python",),
}
REFUSED = "which is still running; give each job a checkpoint_dir of its own"


@pytest.fixture
def start(site):
    install(site)
    site.script(COUNTING, SCRIPT)

    def start(launcher, name, hold=-1, prefix=(), **env):
        if prefix and subprocess.run([*prefix, "true"], check=False).returncode:
            pytest.skip("pid namespaces need root")
        flags = ("--name", name, *site.flags) * (launcher == "remuster")
        command = [*prefix, *LAUNCHERS[launcher], *flags, "train.py", name, str(hold)]
        site.jobs.append(Job(site, command, {**ALONE, **env}, {}))
        if hold >= 0:
            site.jobs[-1].marked(f"{name}-held")
        return site.jobs[-1]

    return start


def finish(job, name):
    for moment in ("on", "back"):
        (job.site / f"{name}-{moment}").touch()
    return job.wait().stdout


def age_lease(site):
    (owner,) = site.path.glob("ckpt/.owner-*")
    os.utime(owner, (time.time() - 3600,) * 2)


def test_a_second_job_is_refused_at_once_and_the_first_is_not_disturbed(site, start):
    owner = start("remuster", "a", hold=7)
    assert REFUSED in start("remuster", "b", RATE="100").wait(1).stderr
    assert site.report("b")["attempts"] == 1
    assert finish(owner, "a") == "20.0\n"
    assert all(step == weight for step, weight in saved_weights(site).items())


def test_a_job_keeps_its_directory_while_all_its_ranks_are_dead(site, start):
    owner = start("remuster", "a", hold=7, DIES="1")
    (site / "a-on").touch()
    owner.marked("a-away")
    age_lease(site)
    assert REFUSED in start("python", "b", RATE="100").wait(1).stderr
    assert (finish(owner, "a"), "resuming at step 5" in owner.stderr) == ("20.0\n", True)


def test_of_jobs_that_start_together_exactly_one_gets_the_directory(site):
    install(site)
    script = """
        # The claim needs no torch, so many can race at little cost.
        from remuster._training.checkpoint import ownership, processes
        claimant = ownership.Claimant("", "", 0, [processes.name(os.getpid())], False)
        mark(f"ready-{os.getpid()}")
        while not os.path.exists("race"):
            pass
        try:
            ownership.Ownership(pathlib.Path("ckpt"), lambda: None).claim(claimant)
            mark(f"outcome-{os.getpid()}", "won")
        except RuntimeError as error:
            mark(f"outcome-{os.getpid()}", "lost" if error.is_final else error)
        wait_for("go")
    """
    site.script(script)
    site.env.update(ALONE)
    (site / "ckpt").mkdir()
    pids = [site.spawn("python", "train.py").pid for _ in range(6)]
    until(lambda: all((site / f"ready-{pid}").exists() for pid in pids))
    (site / "race").touch()
    until(lambda: all((site / f"outcome-{pid}").exists() for pid in pids))
    outcomes = sorted((site / f"outcome-{pid}").read_text() for pid in pids)
    assert outcomes == ["lost"] * 5 + ["won"]


def test_a_job_that_was_killed_leaves_nothing_to_clean_up(site, start):
    killed = start("remuster", "a", hold=7)
    pids = site.processes()
    signal_all(pids, signal.SIGKILL)
    until(lambda: not any(map(state, pids)))
    killed.wait(-signal.SIGKILL)
    successor = start("remuster", "b").wait()
    assert ("resuming at step 5" in successor.stderr, "waiting" in successor.stderr) == (
        True,
        False,
    )


def test_a_job_on_another_machine_is_known_by_its_lease(site, start):
    owner = start("python", "a", hold=7, prefix=ELSEWHERE)
    assert REFUSED in start("python", "b").wait(1).stderr

    pids = site.processes("python")
    # Otherwise the next namespace may get the same number, and so seem to be the same machine.
    namespaces = [os.open(f"/proc/{pid}/ns/pid", os.O_RDONLY) for pid in pids]
    signal_all(pids, signal.SIGKILL)
    owner.process.wait()
    (lease,) = site.path.glob("ckpt/.owner-*")
    # This keeps the lease fresh, however long Python takes to start.
    os.utime(lease, (time.time() + 3600,) * 2)
    successor = start("python", "c", prefix=ELSEWHERE, STEPS="10")
    assert ("waiting up to" in successor.wait().stderr, successor.stdout) == (True, "10.0\n")
    for namespace in namespaces:
        os.close(namespace)

    # That one has ended in good order, and has given its lease up.
    assert "waiting" not in start("python", "d").wait().stderr


def test_a_job_that_was_away_does_not_resume_from_the_job_that_took_its_place(site, start):
    owner = start("remuster", "a", hold=7, DIES="1")
    (site / "a-on").touch()
    owner.marked("a-away")
    age_lease(site)
    start("python", "b", prefix=ELSEWHERE, RATE="100").wait()
    (site / "a-back").touch()
    assert "another job has written checkpoints" in owner.wait(1).stderr
    assert (owner.stdout, site.report("a")["attempts"]) == ("", 2)


def test_a_frozen_job_that_has_lost_its_directory_writes_nothing_more(site, start):
    frozen = start("python", "a", hold=7)
    frozen.process.send_signal(signal.SIGSTOP)
    until(lambda: state(frozen.process.pid) == "T")
    age_lease(site)
    start("python", "b", prefix=ELSEWHERE, STEPS="8").wait()
    frozen.process.send_signal(signal.SIGCONT)
    (site / "a-on").touch()
    assert "has taken over" in frozen.wait(1).stderr
    assert saved_weights(site) == {5: 5, 8: 8}


def test_a_new_allocation_of_a_job_takes_over_from_a_later_epoch_of_the_last(site, start):
    owner = start("remuster", "a", hold=7, DIES="1")
    (site / "a-on").touch()
    owner.marked("a-away")
    (file,) = site.path.glob("ckpt/.owner-*")
    entry = json.loads(file.read_text())
    earlier = {"run": "earlier", "epoch": 9, "names": [entry["uid"]], "processes": ["far/1/1"]}
    file.write_text(json.dumps(entry | earlier))
    assert (finish(owner, "a"), "waiting" in owner.stderr) == ("20.0\n", False)
